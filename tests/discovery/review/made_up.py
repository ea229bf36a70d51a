"""A discovery with made-up figures, and a real MLflow store that holds it."""

import atexit
import shutil
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from discovery.dataset.table import label_table, sample_table
from discovery.learning.training import Training
from discovery.metrics.basis import Basis
from discovery.metrics.results import Candidate, Discovery
from discovery.mining.mine import Mined, mine
from discovery.review.log_runs import log_discovery
from discovery.review.mlflow_store import Store
from discovery.review.run_tags import runs_by_id
from gpu_profiler.labels.label import DeviceInfo, KernelInfo, Label, Origin
from gpu_profiler.profile import Counts
from opgraph.fusion.group import cut
from opgraph.fusion.sample import op_by_op
from rule_export.language.parser import parse_rules
from rule_export.match.rule_match import matches
from tests.fusemine.running import write_graph
from tests.graphs import Builder

RULES = parse_rules("""
rule chain for cpu { pattern pointwise -> pointwise  guard bytes_saved >= 4 KiB  rewrite fuse  priority 60 }
rule silu for cpu { pattern Mul(x, Sigmoid(x))  rewrite fuse  priority 80 }
rule into_reduce for cuda { pattern pointwise -> reduce  rewrite fuse  priority 50 }
""")
HOSTILE = "`x` <img src=x> [red]\x1b[2J **$y$** [a](b) <code>"
DEVICE = DeviceInfo("cpu", "Made-up CPU", "abc123")
SPEEDUPS = {16: 0.5, 64: 1.0, 1024: 0.8, 4096: 1.5, 65536: 2.0}
"""Of a SiLU, by its length. Fusing saves 12 bytes for each element, so `chain` matches the last three."""


def silu(length):
    b = Builder()
    x = b.input(length)
    graph = b.graph(b.op("Mul", x, b.op("Sigmoid", x)))
    return op_by_op(cut(graph, graph.working_nodes).group)


def basis_of(rule):
    """Each length occurs twice in a model with a hostile name, and the longest three times in another."""
    labels = [
        Label(
            (10.0,) * 5,
            (10.0 * speedup,) * 5,
            sample=silu(length),
            device=DEVICE,
            fused_kernel=KernelInfo("fused", {"registers": 20 + speedup * 2}),
            unfused_kernels=(KernelInfo("part"),) * 2,
            versions={},
        )
        for length, speedup in SPEEDUPS.items()
    ]
    origins = {label.sample.key: (Origin(HOSTILE, "a", 2, True),) for label in labels}
    origins[labels[-1].sample.key] += (Origin("=bert", "b", 3, True),)
    hits = {x.sample.key: Mined(x.sample, origins[x.sample.key]) for x in labels if matches(rule, x.sample)}
    asked = sample_table([silu(2**n) for n in range(2, 20)])
    answers = asked.assign(answer=np.where(asked["bytes_saved"] >= 4096, 2.0, -1.0))
    return Basis(label_table(labels, origins), frozenset(list(origins)[3:]), hits, 20, answers)


@cache
def mined(target="cpu"):
    """One model with SiLUs: two of a length that has a label, and one of twice that, which has none."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    lengths = {"a": 65536, "b": 65536, "c": 131072}
    inputs, outputs = (", ".join(f"float[{n}] {x}{end}" for x, n in lengths.items()) for end in ("", "_out"))
    body = (f"[{x}_gate] {x}_s = Sigmoid({x}) [{x}_mul] {x}_out = Mul({x}, {x}_s)" for x in lengths)
    path = write_graph(folder / "gates.onnxtxt", f"({inputs}) => ({outputs})", "\n".join(body))
    return mine([path], target=target, jobs=0)


def discovery(rules=RULES, speedup=1.5, target="cpu"):
    candidate = Candidate(
        rule=rules[0],
        kind="merge",
        judged_on="held-out architectures",
        baseline="its two parts",
        support=2,
        precision=None,
        loss_share=0.0,
        speedup=speedup,
        worst_speedup=None,
        peak_memory=0.75,
        coverage=0.25,
        op_by_op_speedup=None,
        models=(HOSTILE,),
    )
    training = Training(
        parameters={"max_depth": 4},
        split="architecture",
        held_out=("bert",),
        training_labels=80,
        held_out_labels=40,
        training_loss=(0.6, 0.4, 0.3),
        held_out_loss=(0.65, 0.5, 0.45),
        auc=0.875,
        calibration=((0.1, 0.2), (0.9, 0.8)),
        importance={"bytes_saved": 0.7, "recompute": 0.3},
    )
    return Discovery(
        target=target,
        device=replace(DEVICE, target=target),
        shipped_labels=False,
        seed=0,
        budget_s=10,
        mining=mined(target),
        counts=Counts(measured=120),
        wins=90,
        ties=20,
        losses=10,
        training=training,
        candidates=tuple(replace(candidate, rule=rule, basis=basis_of(rule)) for rule in rules),
        coverage=0.5,
        precision=0.9,
        loss_share=0.0,
        notes=(),
    )


def filled_store(folder):
    """A copy, because MLflow takes seconds to make a store."""
    shutil.copytree(_original().folder, folder)
    return Store(folder)


def set_tag(store, rule, value):
    """As MLflow's page does."""
    with store.client() as client:
        client.set_tag(runs_by_id(client)[rule.id][0].info.run_id, "review", value)


@cache
def _original():
    store = Store(Path(tempfile.mkdtemp()), team="")
    atexit.register(shutil.rmtree, store.folder)
    log_discovery(store, discovery())
    return store
