"""The whole discovery, from mined models to judged candidates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from discovery.classifier import train, training_report
from discovery.dataset import decisions
from discovery.guards import USUAL
from discovery.judging import judge
from discovery.labelling import label
from discovery.learning import learn_rules
from discovery.miner import Mining
from discovery.progress import Progress, silent
from discovery.regions import region_speedup
from discovery.results import Candidate, Discovery, RegionSpeedup
from discovery.sources import HOW_TO_GET_LABELS, Source, stored_source
from discovery.splits import Split, split_table
from gpu_profiler.device import Device
from gpu_profiler.profiling import Counts
from gpu_profiler.store import LabelStore

_MINED_SHARE = 0.85
"""Of the budget. The rest goes to the patterns' baselines, and then to the held-out regions."""


def discover(
    mining: Mining,
    store: LabelStore,
    device: Device[Any] | None,
    *,
    budget_s: float,
    seed: int = 0,
    shipped_labels: Sequence[Path] = (),
    progress: Progress = silent,
) -> Discovery:
    """Without a device nothing is measured: the labels are the store's, or else the shipped ones."""
    if device:
        counts = label(mining, device, store, _MINED_SHARE * budget_s, progress, seed)
        source = Source(store, device.info, device, budget_s - counts.elapsed_s, progress)
    else:
        source = stored_source(store, mining.target, shipped_labels)
        counts = Counts(
            reused=source.store.devices()[source.info], failures=len(source.store.failures(source.info))
        )

    progress("learning", 0, 1, "")
    table = source.table()
    split = split_table(table, seed)
    training, held_out = decisions(split.training), decisions(split.held_out)
    classifier = train(training, seed, training=training, held_out=held_out)
    learned = learn_rules(table, split.training, classifier, source, USUAL, seed)
    regions = region_speedup(mining, frozenset().union(*training["architectures"]), learned.rules, source)

    progress("judging", 0, 1, "")
    judgement = judge(learned, split, mining)
    verdicts = Counter(table["verdict"])
    return Discovery(
        target=mining.target,
        device=source.info,
        shipped_labels=source.shipped,
        seed=seed,
        budget_s=budget_s,
        mining=mining,
        counts=counts,
        wins=verdicts["win"],
        ties=verdicts["tie"],
        losses=verdicts["loss"],
        training=training_report(classifier, split),
        candidates=judgement.candidates,
        coverage=judgement.coverage,
        precision=judgement.precision,
        loss_share=judgement.loss_share,
        regions=regions,
        notes=(*source.notes, *_caveats(split, judgement.candidates, regions)),
    )


def _caveats(split: Split, candidates: Sequence[Candidate], regions: RegionSpeedup | None) -> list[str]:
    trained, judged = (set(decisions(side)["verdict"]) for side in (split.training, split.held_out))
    losers = [candidate.rule.name for candidate in candidates if (candidate.speedup or 1) < 1]
    caveats = {
        "With too few unlike architectures, the labels were split by structure. "
        "The figures may flatter the rules on other models.": split.by == "structure",
        f"No training label lost, so no guard has met a loss. {HOW_TO_GET_LABELS}": "loss" not in trained,
        f"No rule has enough wins behind it. {HOW_TO_GET_LABELS}": not candidates,
        f"On unseen labels these lost more than they won: {', '.join(losers)}.": losers,
        "There is no AUC: it takes held-out labels that won and others that did not.": (
            "win" not in judged or len(judged) < 2
        ),
        "There is no region speedup: most of the regions have no label under these rules. "
        "A larger --budget measures them.": not regions,
        "No model was held out, so the region speedup is that of the models that were trained on.": (
            regions and not regions.held_out
        ),
    }
    return [sentence for sentence, applies in caveats.items() if applies]
