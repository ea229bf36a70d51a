"""The one child process of `apply`. ONNX Runtime may crash, and so may a kernel, so both run there."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from hostutil.garbage_collection import release_memory
from hostutil.worker import Crash
from ort_backend.check.compare import Comparison, OutputComparer
from ort_backend.check.crash_recovery import Attempts, persevering
from ort_backend.check.reference_runs import Original
from ort_backend.emit.emit_model import Emitted
from ort_backend.load.optimize_model import Optimised
from ort_backend.load.ort_optimizer import LoadLimits, limited_session
from ort_backend.load.sample_inputs import Sizes, Unchecked
from ort_backend.sessions import Level, checking_options, checking_session

MAX_ISA = "FUSEMINE_MAX_ISA"
_Result = TypeVar("_Result")


@contextmanager
def checking(data: Path) -> Iterator[Checker]:
    """The child keeps its files beside `data`."""
    with persevering(_Child, data.with_name(f"{data.name}.step")) as call:
        yield Checker(call)


@dataclass(frozen=True)
class Checker:
    """What runs the model raises `Unchecked`, or `RuntimeRefusal` if the user's inputs do not suit it."""

    _call: Callable[..., Any]

    def load(self, source: Path, saved: Path | None, level: Level, room: LoadLimits) -> None:
        self._call(_Child.load, source, saved, level, room)

    def running_sizes(self, optimised: Optimised) -> tuple[Sizes, Sizes]:
        return cast(tuple[Sizes, Sizes], self._run(_Child.running_sizes, optimised))

    def verify(self, optimised: Optimised, emitted: Emitted, isa: str = "") -> Comparison:
        """A portable library runs its kernels for `isa`, or else its best."""
        return cast(Comparison, self._run(_Child.verify, optimised, emitted, isa))

    def fault(self, optimised: Optimised, emitted: Emitted) -> str:
        """How the model's outputs differ from the original's, or else "". It blames no group."""
        return cast(str, self._run(_Child.fault, optimised, emitted))

    def with_original(
        self, function: Callable[..., _Result], optimised: Optimised, *args: Any, **kwargs: Any
    ) -> _Result:
        """Calls `function(original, optimised, *args, **kwargs)` in the child."""
        return cast(_Result, self._run(_Child.with_original, partial(function, **kwargs), optimised, *args))

    def _run(self, *args: Any) -> Any:
        try:
            return self._call(*args)
        except Crash as crash:
            raise Unchecked(str(crash)) from crash


class _Child:
    """It keeps only what saves time. A crash loses that, and the next child makes it again."""

    def __init__(self, attempts: Attempts) -> None:
        self._attempts = attempts
        self._loaded: Any = None
        self._judge: OutputComparer | None = None
        self._early: Future[object] | None = None

    def __call__(self, method: Callable[..., Any], *args: Any) -> Any:
        if early := self._early:
            self._early = None
            early.result()
        try:
            return method(self, *args)
        finally:
            release_memory()

    def load(self, source: Path, saved: Path | None, level: Level, room: LoadLimits) -> None:
        """The session that optimises the original goes on to give its outputs."""
        session = limited_session(source, saved, checking_options(level), room)
        self._loaded = None if self._judge else session

    def running_sizes(self, optimised: Optimised) -> tuple[Sizes, Sizes]:
        if not (optimised.graph.sizes or optimised.inputs.sizes):
            # No size waits for the original's runs, so they go on while the parent plans.
            self._early = (pool := ThreadPoolExecutor(1)).submit(self._judge_of, optimised)
            self._early.add_done_callback(lambda _: release_memory())
            pool.shutdown(wait=False)
            return {}, {}
        original = self._judge_of(optimised).original
        return original.sizes, original.inner.sizes

    def verify(self, optimised: Optimised, emitted: Emitted, isa: str = "") -> Comparison:
        os.environ[MAX_ISA] = isa
        return self._judge_of(optimised).compare(optimised, emitted, isa)

    def fault(self, optimised: Optimised, emitted: Emitted) -> str:
        os.environ[MAX_ISA] = ""
        return self._judge_of(optimised).fault(emitted)

    def with_original(self, function: Callable[..., Any], optimised: Optimised, *args: Any) -> Any:
        return function(self._judge_of(optimised).original, optimised, *args)

    def _judge_of(self, optimised: Optimised) -> OutputComparer:
        if not self._judge:
            session = self._loaded or checking_session(optimised.original, optimised.level)
            self._loaded = None
            self._judge = OutputComparer(Original(optimised, session, self._attempts))
        return self._judge
