// Holds the GPU while the host queues launches behind it. It waits for the clock and not for the host, so
// it cannot deadlock when the driver's queue fills.
extern "C" __global__ void hold(long long cycles) {
    const long long start = clock64();
    while (clock64() - start < cycles) continue;
}
