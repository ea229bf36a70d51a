"""Brings a CSV of latencies into a workspace, and revokes the rules that lose in it."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from discovery.feedback.latency_csv import Row, read_sheet, refusal
from discovery.feedback.rule_record import RuleRecord, in_production
from fusemine.api.latency_nodes import Finder
from fusemine.api.plan import TARGET
from fusemine.approval.rules_in_use import Warn, revoke
from fusemine.terminal.console import count
from fusemine.workspace.workspace import Workspace
from gpu_profiler.backends.registry import open_device, pick_target
from gpu_profiler.labels.label import DeviceInfo
from gpu_profiler.labels.production_latency import Latency, is_name_of, named_device
from gpu_profiler.labels.store import LabelStore
from hostutil.errors import FusemineError
from opgraph.targets import AUTO, DEFAULT_TARGET
from rule_export.language.ast import Rule

REPEATS = 5
"""Fewer rows than this do not show their own noise: all five on one side is a chance of 3%."""
THIS_MACHINE = "local"


@dataclass(frozen=True)
class Judged:
    rule: Rule
    device: DeviceInfo
    record: RuleRecord


@dataclass(frozen=True)
class Imported:
    rows: int
    latencies: tuple[Latency, ...]
    new: int
    judged: tuple[Judged, ...]
    revoked: tuple[Rule, ...]
    version: int | None
    """Of the library, if this changed it."""


def import_latencies(workspace: Workspace, path: Path, warn: Warn) -> Imported:
    """All of the file, or nothing. If it is cut short, importing the file again finishes it."""
    sheet = read_sheet(path)
    finder = Finder(workspace, path.parent, warn)
    with LabelStore(workspace.labels if workspace.labels.exists() else None) as store:
        devices = _Devices(workspace, list(store.devices()))
    notes: dict[str, None] = {}
    latencies = _latencies(path, sheet.rows, finder, devices, lambda note: notes.setdefault(note))
    if sheet.unread:
        warn(f"These columns were not read: {', '.join(sheet.unread)}.")
    for note in notes:
        warn(note)
    workspace.create()
    with LabelStore(workspace.labels) as store:
        new = store.merge((), {}, latencies)
    judged = [
        Judged(finder.rule(rule_id), device, record)
        for (rule_id, device), record in in_production(latencies).items()
    ]
    losers = [each for each in judged if each.record.verdict == "loss" and each.rule.id in finder.in_use]
    evidence: defaultdict[str, str] = defaultdict(str)
    for each in losers:
        evidence[each.rule.id] += f" It lost in production on {each.device}, by {path.name}: {each.record}."
    version = (
        revoke(workspace, {key: text.strip() for key, text in evidence.items()}, warn) if losers else None
    )
    revoked = tuple(dict.fromkeys(each.rule for each in losers))
    return Imported(len(sheet.rows), tuple(latencies), new, tuple(judged), revoked, version)


class _Devices:
    def __init__(self, workspace: Workspace, labelled: Sequence[DeviceInfo]) -> None:
        self._workspace, self._labelled = workspace, labelled
        self._local = cache(self._open)

    def target_of(self, row: Row) -> str:
        """Empty if its device does not tell."""
        if row.device.casefold() == THIS_MACHINE:
            return DEFAULT_TARGET if pick_target(AUTO) == DEFAULT_TARGET else ""
        return next((each.target for each in self._labelled if is_name_of(row.device, each)), "")

    def named(self, row: Row, target: str, note: Warn) -> DeviceInfo:
        if row.device.casefold() == THIS_MACHINE:
            return replace(self._local(target), threads=row.threads or 1)
        known = [each for each in self._labelled if is_name_of(row.device, each)]
        if known and all(each.target != target for each in known):
            raise FusemineError(
                f"{row.device!r} is a {known[0].target} device, and the row is about {target}"
            )
        if len({each.fingerprint for each in known}) > 1:
            prints = ", ".join(sorted({each.fingerprint for each in known}))
            raise FusemineError(
                f"several devices are called {row.device!r}; give one of the fingerprints {prints}"
            )
        if known:
            by_full_name = len(known) == 1 and not is_name_of(row.device, replace(known[0], threads=0))
            return replace(known[0], threads=row.threads or (known[0].threads if by_full_name else 1))
        others = ", ".join(dict.fromkeys(each.name for each in self._labelled if each.target == target))
        note(
            f"The workspace has no labels of a device called {row.device.casefold()!r}, so its latencies "
            f"are kept apart. For this machine write {THIS_MACHINE!r}."
            + f" The labels are of {others}."
            * bool(others)
        )
        return named_device(target, row.device, row.threads or 1)

    def _open(self, target: str) -> DeviceInfo:
        with self._workspace.cache() as cache_dir:
            return open_device(target, 1, 0, cache_dir).info


def _latencies(
    path: Path, rows: Sequence[Row], finder: Finder, devices: _Devices, note: Warn
) -> list[Latency]:
    """Rows that time the same thing on the same device are the rounds of one latency."""
    now = time.time()
    # A long file repeats a few subjects, and each is looked up once.
    spellings: defaultdict[Row, list[Row]] = defaultdict(list)
    for row in rows:
        spellings[replace(row, line=0, fused_us=1, unfused_us=1, noise=None)].append(row)
    found: dict[str, tuple[Latency, list[Row]]] = {}
    problems = {}
    for own in spellings.values():
        try:
            first = _latency(own[0], f"{path.name}:{own[0].line}", now, finder, devices, note)
            found.setdefault(first.subject, (first, []))[1].extend(own)
        except FusemineError as error:
            problems[own[0].line] = str(error)
    latencies = []
    for first, own in found.values():
        own.sort(key=lambda row: row.line)
        stated = [row.noise for row in own if row.noise is not None]
        if len(own) < REPEATS and not stated:
            problems[own[0].line] = (
                f"its noise is unknown: it has {count(len(own), 'row')}; give {REPEATS} or more, or noise_pct"
            )
        latencies.append(
            replace(
                first,
                fused_rounds_us=tuple(row.fused_us for row in own),
                unfused_rounds_us=tuple(row.unfused_us for row in own),
                stated_noise=statistics.median(stated or [0.0]),
            )
        )
    if problems:
        raise refusal(path, problems)
    return latencies


def _latency(row: Row, source: str, now: float, finder: Finder, devices: _Devices, note: Warn) -> Latency:
    rule = finder.rule(row.rule, TARGET if row.node else devices.target_of(row)) if row.rule else None
    node = finder.node(row.model, row.node, row.dims, rule) if row.node else None
    if node and not rule and len(node.rules) == 1:
        [rule] = node.rules
    elif node and not rule:
        names = ", ".join(each.name for each in node.rules)
        note(f"{source}: several rules formed it, so it counts for none until the row names one: {names}.")
    return Latency(
        (row.fused_us,),
        (row.unfused_us,),
        device=devices.named(row, rule.target if rule else TARGET, note),
        rule=rule.id if rule else "",
        model=str(node.model) if node else " ".join([row.model, *row.dims.split()]),
        node=node.at if node else "",
        sample=node.sample if node else None,
        source=source,
        imported_at=now,
    )
