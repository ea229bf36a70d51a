"""Model files become a stream of extracts: from the cache, from a cluster, or from child processes."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Generator, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from discovery.mining.cache import Content, MiningCache, file_bytes
from discovery.mining.graph_samples import GraphSamples
from discovery.mining.mine_file import MiningJob, Remote, Setting, miner_version
from discovery.mining.processes import MiningProcesses, UnusableError
from hostutil.cores import usable_cores
from hostutil.errors import FusemineError
from opgraph.limits import memory_bytes

JOBS_VARIABLE = "FUSEMINE_JOBS"
_MOST_JOBS = 16
"""By default. Each process takes about 100 MB before it reads a model."""
_READ_AHEAD = 256
"""In models. Results wait for those before them, so that their order is that of the files."""
_MOST_SENT_BYTES = 256 << 20
_COPIES = 8
"""A generous count of the copies of a model that parsing and optimising hold at once."""


@dataclass(frozen=True)
class Extracted:
    path: Path
    written: GraphSamples | None
    optimised: GraphSamples | None
    problem: str
    """Why one that was asked for is None. It names the file."""
    is_cached: bool


class Extractor:
    def __init__(
        self,
        dims: Mapping[str, int],
        target: str,
        optimise: bool,
        cache_dir: Path | None,
        jobs: int | None,
        remote: Remote | None,
    ) -> None:
        """`jobs` is how many models are mined at a time: by `remote` if there is one. 0 starts no process."""
        self._settings = [
            Setting(dict(dims), target, optimised) for optimised in (False, True)[: 1 + optimise]
        ]
        local_jobs = _default_jobs() if jobs is None or remote else jobs
        self._jobs = max(1, local_jobs if jobs is None else jobs)
        self._remote = remote
        self._processes = MiningProcesses(local_jobs, cache_dir)
        self._share_bytes = memory_bytes() // max(1, local_jobs)
        self._large = threading.Lock()
        self.cache = MiningCache(cache_dir) if cache_dir else None

    def extracted(self, files: Iterable[Path]) -> Generator[Extracted, None, None]:
        """One for each file, in their order. Call it once."""
        for setting in self._settings:
            miner_version(setting.optimised)  # Once, and not in each thread.
        threads = ThreadPoolExecutor(self._jobs, "mining")
        waiting: deque[Future[Extracted]] = deque()
        try:
            for path in files:
                waiting.append(threads.submit(self._model, path))
                if len(waiting) > max(_READ_AHEAD, 4 * self._jobs):
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            self._processes.close()

    def _model(self, path: Path) -> Extracted:
        extracts: list[GraphSamples | None] = [None, None]
        problem, is_cached = "", True
        try:
            for setting in self._settings:
                data, was_cached = self._graph(path, setting)
                extracts[setting.optimised] = GraphSamples.from_bytes(data)
                is_cached &= was_cached
        except UnusableError as error:
            problem, is_cached = str(error), False
        return Extracted(path, extracts[0], extracts[1], problem, is_cached)

    def _graph(self, path: Path, setting: Setting) -> tuple[bytes, bool]:
        """Its extract, and whether that came from the cache."""
        content = self.cache.content(path, setting) if self.cache else None
        if content is None:
            with self._room_for(file_bytes(path)):
                content = self._processes.content(path, setting)
            if self.cache:
                self.cache.keep_content(path, setting, content)
        if self.cache and (cached := self.cache.extract(content, setting)):
            return cached, True
        data = self._mined(path, setting, content)
        if self.cache:
            self.cache.keep_extract(content, setting, data)
        return data, False

    def _mined(self, path: Path, setting: Setting, content: Content) -> bytes:
        if self._remote and len(content.sizes) == 1 and content.sizes[0] <= _MOST_SENT_BYTES:
            # Whatever went wrong there is tried again here, where the cause can be told and the file named.
            with suppress(Exception):
                version = miner_version(setting.optimised)
                return self._remote(MiningJob(path.suffix, path.read_bytes(), setting, version))
        with self._room_for(sum(content.sizes if setting.optimised else content.sizes[:1])):
            return self._processes.extract(path, setting)

    def _room_for(self, model_bytes: int) -> AbstractContextManager[object]:
        """Models that need more than one job's share of the memory take turns."""
        return self._large if _COPIES * model_bytes > self._share_bytes else nullcontext()


def _default_jobs() -> int:
    if not (given := os.environ.get(JOBS_VARIABLE, "").strip()):
        return min(usable_cores(), _MOST_JOBS)
    if not given.isdecimal() or len(given) > 3:
        raise FusemineError(f"{JOBS_VARIABLE}={given}: expected a number of processes, from 0 to 999")
    return int(given)
