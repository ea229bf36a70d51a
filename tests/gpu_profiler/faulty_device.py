"""The CPU device, with a hand-written faulty kernel for Abs(Neg(x)) at certain lengths."""

from dataclasses import dataclass

from gpu_profiler.backends.cpu.device import CpuDevice, open_cpu
from gpu_profiler.backends.cpu.kernel_cache import CpuKernel
from kernelgen.cpu.kernel import CKernel
from kernelgen.ir.loop_nest import Unsupported
from opgraph.fusion.group import digest

ABS = "for (int i = 0; i < n; i++) y[i] = x[i] < 0 ? -x[i] : x[i];"
FAULTS = {
    "short": f"n--; {ABS}",
    "long": f"n++; {ABS}",
    "scribbler": f"{ABS} x[3] = 0;",
    "crash": "*(volatile int *)0 = 0;",
    "hang": "for (;;) {}",
    "syntax": "not C",
    "hungry": "return 1;",
    "unsupported": "",
    "generator": "",
}
LENGTHS = {name: 101 + at for at, name in enumerate(FAULTS)}


@dataclass(frozen=True)
class FaultyDevice(CpuDevice):
    faulty_ops: int = 2
    """1 puts the faults into the unfused side."""

    def kernel(self, group):
        length = group.types["x0"].elements
        fault = next((name for name, n in LENGTHS.items() if n == length), None)
        if not fault or len(group.nodes) != self.faulty_ops or group.nodes[-1].op != "Abs":
            return super().kernel(group)
        if fault == "unsupported":
            raise Unsupported("no kernel")
        if fault == "generator":
            raise KeyError("a slip")
        source = (
            f"int faulty_{fault}(void *const *buffers, const int64_t *sizes, long part, long parts) {{\n"
            f"float *x = buffers[0], *y = buffers[1]; int n = {length};\n{FAULTS[fault]}\nreturn 0; }}\n"
        )
        return CpuKernel(CKernel(f"faulty_{fault}", source), digest(source))


def faulty_device(cache_dir, faulty_ops=2):
    cpu = open_cpu(1, cache_dir)
    return FaultyDevice(cpu.info, cpu.versions, cpu.cache, faulty_ops)
