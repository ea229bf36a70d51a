/* The threads of the session that runs a node. The API does not tell their number, so they are counted. */
enum { MAX_PARTS = 64 };

static int64_t most_parts; /* one for each core */

static int64_t distinct_workers(const pthread_t *workers, int64_t parts) {
    int64_t count = 0;
    for (int64_t part = 0; part < parts; part++) {
        int64_t first = 0;
        while (!pthread_equal(workers[first], workers[part])) first++;
        count += first == part;
    }
    return count;
}
