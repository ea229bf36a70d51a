"""What `bench` and `evaluate` print for Inductor."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from fusemine.api.inductor import CONTROL, HAND_WRITTEN, RULES, Evaluated
from fusemine.terminal import console
from hostutil.errors import FusemineError
from inductor_backend.compare import DEFAULT, Comparison
from ort_backend.bench.paired_timing import Estimate

_SIDES = (RULES, HAND_WRITTEN, CONTROL)


def report_bench(device: str, threads: int, found: Comparison) -> dict[str, Any]:
    whole, kernels = found.timing(RULES), found.timing(RULES, in_kernels=True)
    default, ruled = found.built[DEFAULT], found.built[RULES]
    if not default.has_weights:
        console.say("It has no weights, so both sides get the same seeded ones.")
    sizes = f" at {console.format_sizes(default.sizes)}" if default.sizes else ""
    console.say(f"{device}, {console.count(threads, 'thread')}, {whole.rounds} alternating rounds{sizes}.\n")
    sides = {
        "default torch.compile": (whole.baseline_ms, kernels.baseline_ms, default),
        "with the rules": (whole.other_ms, kernels.other_ms, ruled),
    }
    console.table(
        ["", ">latency, ms", ">in generated kernels", ">kernels", ">error against eager"],
        [
            (name, f"{a.value:.4g}", f"{b.value:.4g}", c.kernels, f"{c.error:.1e}")
            for name, (a, b, c) in sides.items()
        ],
    )
    doubt = ", which is within the noise" * (whole.speedup.low <= 1 <= whole.speedup.high)
    console.say(f"\nModel speedup, with its 95% interval: {_times(whole.speedup)}{doubt}.")
    console.say(f"In Inductor's generated kernels: {_times(kernels.speedup)}.")
    require_right({"it": found})
    estimates = {"baseline_ms": whole.baseline_ms, "fused_ms": whole.other_ms, "speedup": whole.speedup}
    estimates |= {"baseline_kernel_ms": kernels.baseline_ms, "fused_kernel_ms": kernels.other_ms}
    estimates |= {"kernel_speedup": kernels.speedup}
    return (
        {"compiler": "inductor", "device": device, "threads": threads, "sizes": default.sizes}
        | {"rounds": whole.rounds, "baseline_kernels": default.kernels, "fused_kernels": ruled.kernels}
        | {"baseline_error": default.error, "fused_error": ruled.error}
        | {key: each.value for key, each in estimates.items()}
        | {f"{key}_interval": [each.low, each.high] for key, each in estimates.items()}
    )


def report_evaluation(found: Evaluated) -> dict[str, Any]:
    for reason in found.skipped:
        console.note(f"Skipped {reason}")
    console.say(
        f"Labels at hand are of {', '.join(found.seen)}, which flatters the rules."
        if found.seen
        else "No label at hand is of these models."
    )
    console.say(f"Speed over default torch.compile on {found.device}. The control is the default again.")
    result: dict[str, Any] = {"device": found.device, "trained_on": found.seen, "skipped": found.skipped}
    for title, key, in_kernels in (("generated kernels", "kernels", True), ("whole model", "whole", False)):
        timings = {
            name: [each.timing(s, in_kernels=in_kernels) for s in _SIDES]
            for name, each in found.models.items()
        }
        means = [found.mean(side, in_kernels=in_kernels) for side in _SIDES]
        rows = [
            (name, f"{own[0].baseline_ms.value:.3g}", *(_times(t.speedup) for t in own))
            for name, own in timings.items()
        ]
        console.say()
        console.table(
            [title, ">default, ms", *(f">{side}" for side in _SIDES)],
            [*rows, ("geometric mean", "", *map(_times, means))],
        )
        lead = found.mean(RULES, HAND_WRITTEN, in_kernels)
        console.say(f"The rules over the hand-written rule: {_times(lead)}.")
        result[key] = {
            "mean": dict(zip(_SIDES, map(asdict, means), strict=True)),
            "rules_over_hand_written": asdict(lead),
            "models": {
                name: dict(zip(_SIDES, map(asdict, own), strict=True)) for name, own in timings.items()
            },
        }
    console.say("\nIntervals are 95%. Those of a mean come from drawing the models and their noise again.")
    result["errors"] = {
        name: {s: b.error for s, b in each.built.items()} for name, each in found.models.items()
    }
    require_right(found.models)
    console.say("Under the rules, every model's outputs are as close to eager's as the default's are.")
    return result


def require_right(models: Mapping[str, Comparison]) -> None:
    for name, each in models.items():
        if not each.is_right(RULES):
            raise FusemineError(
                f"do not use these rules on {name}: an output moves away from eager's. "
                f"The largest error is {each.built[RULES].error:.1e}, and was {each.built[DEFAULT].error:.1e}"
            )


def _times(speedup: Estimate) -> str:
    return f"{speedup.value:.3f}x ({speedup.low:.3f} to {speedup.high:.3f})"
