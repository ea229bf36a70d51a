"""How long the commands take, each from a cold workspace."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated, Literal

import onnx
import typer

from benchmarks.common import command_line, print_device, run_fusemine, scratch_folder
from fusemine.workspace import shipped
from fusemine.workspace.starter_rules import starter_rules
from fusemine.workspace.workspace import Workspace
from opgraph.files.external_data import size_bytes
from opgraph.files.protos import all_tensors
from opgraph.files.read_model import parsed_model
from ort_backend.bench.bench import with_weights
from rule_export.language.parser import parse_rules
from rule_export.language.printer import format_rules

app = command_line(__doc__)

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
FIGURES = ("samples", "wins", "ties", "losses", "failures", "auc", "candidates", "coverage", "speedup")
RUNS = {
    "mine": (["mine", *shipped.ZOO_CORE, LIGHT], ("models", "skipped", "groups"), "none skipped, 30 s"),
    "stored": (["discover", "--target", "cpu", "--budget", "0"], FIGURES, "60 s"),
    "default": (["discover", "--target", "cpu"], FIGURES, "2,000 labels, 480 s, 4 GB"),
}
APPLY_RUNS = {"no-measure": (["--no-measure"], 20), "timed": ([], 60)}
JOINED = ("swin", "gpt2", "whisper_encoder", "unet_block", "lstm", "adamw", "dlrm")
OPSET = 18
MORE_PATTERNS = (
    "Sigmoid(x)",
    "Tanh(x)",
    "Erf(x)",
    "Sqrt(x)",
    "Neg(x)",
    "Div(x, y)",
    "Relu(x)",
    "Mul(x, Sigmoid(x))",
)


@app.command()
def discover(
    only: Annotated[Literal["mine", "stored", "default"] | None, typer.Option()] = None,
    keep: Annotated[
        Path | None, typer.Option(help="A new folder that keeps the default run's workspace.")
    ] = None,
    seed: int = 0,
):
    """The time and peak memory of `mine`, `discover --budget 0` and a default `discover`."""
    print_device()
    for name in [only] if only else RUNS:
        words, figures, wanted = RUNS[name]
        seeded = ["--seed", seed] if words[0] == "discover" else []
        with scratch_folder() as scratch:
            run = run_fusemine(keep if keep and name == "default" else scratch, *words, *seeded)
        print(f"{name}: {run.seconds:.0f} s, {run.peak_bytes / 1e9:.2f} GB (wanted: {wanted})")
        print("  " + ", ".join(f"{figure} {run.result[figure]}" for figure in figures), flush=True)


def joined_model() -> onnx.ModelProto:
    joined = onnx.ModelProto(ir_version=10, opset_import=[onnx.helper.make_opsetid("", OPSET)])
    for name in JOINED:
        model = onnx.load(shipped.ZOO / f"{name}.onnx", load_external_data=False)
        joined.graph.MergeFrom(onnx.compose.add_prefix_graph(model.graph, f"{name}/"))
    return joined


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def apply(context: typer.Context, model: Annotated[Path | None, typer.Option(help="Your own.")] = None):
    """Applies a model of 1,000 nodes from a cold cache, without timing and with it.

    The model is several of the zoo's side by side, with seeded weights, so that few of its groups are equal.
    Other options go to `fusemine apply`.
    """
    print_device()
    with scratch_folder() as folder:
        if not model:
            onnx.save(joined_model(), model := folder / "weightless.onnx")
        source, _ = with_weights(model, folder, seed=0)
        proto = parsed_model(source, skip_weights=True)
        weight_bytes = sum(map(size_bytes, all_tensors(proto)))
        print(f"{len(proto.graph.node):,} nodes, {weight_bytes / 1e6:.0f} MB of weights")
        os.sync()  # Or writing the source out would slow the first run.
        for name, (words, wanted_s) in APPLY_RUNS.items():
            workspace, output = folder / name, folder / f"{name}.onnx"
            Workspace.at(workspace).create()
            run = run_fusemine(workspace, "apply", source, "-o", output, *words, *context.args)
            figures = ", ".join(
                f"{figure} {run.result[figure]}" for figure in ("groups", "speedup", "labels")
            )
            print(
                f"{name}: {run.seconds:.1f} s (wanted: {wanted_s}), peak {run.peak_bytes / 1e6:,.0f} MB, "
                f"{run.peak_bytes / weight_bytes:.2f} times the weights (wanted: 3); {figures}",
                flush=True,
            )
            output.unlink()


def queued(workspace: Path, wanted: int) -> list[str]:
    ids = [item["id"] for item in run_fusemine(workspace, "rules", "list").result]
    more = parse_rules(
        "".join(f"rule r{n} for cpu {{ pattern {p} rewrite fuse }}" for n, p in enumerate(MORE_PATTERNS))
    )
    more = [rule for rule in (*more, *starter_rules()) if rule.target == "cpu" and rule.id not in ids]
    if more := more[: max(wanted - len(ids), 0)]:
        (file := workspace / "more.rules").write_text(format_rules(more))
        run_fusemine(workspace, "rules", "propose", file)
    return [*ids, *(rule.id for rule in more)][:wanted]


def gated(source: Path, workspace: Path, ids: list[str]) -> None:
    shutil.copytree(source, workspace, ignore=shutil.ignore_patterns("cache"))
    decided = run_fusemine(workspace, "rules", "approve", *ids, check=False)  # A gate may refuse some.
    passed = sum(item["status"] == "approved" for item in decided.result)
    print(f"gates on {len(ids)} from a cold cache: {decided.seconds:.0f} s; {passed} passed", flush=True)


def exported(workspace: Path) -> bytes:
    run_fusemine(workspace, "export", "-o", workspace / "out.rules")
    return (workspace / "out.rules").read_bytes()


@app.command()
def gates(
    rules: int = 40, labels: Annotated[Path | None, typer.Option(help="By default, the shipped ones.")] = None
):
    """Times the gates on one rule and on many, and checks a rollback's bytes.

    The rules are the candidates of `discover --budget 0`, and then others to make up the count.
    """
    with scratch_folder() as folder:
        source, one, many = (folder / name for name in ("source", "one", "many"))
        if labels:
            run_fusemine(source, "labels", "import", labels)
        run_fusemine(source, "discover", *shipped.ZOO_CORE, "--target", "cpu", "--budget", 0)
        ids = queued(source, rules)
        empty = exported(source)
        gated(source, one, ids[:1])
        gated(source, many, ids)
        full = exported(many)
        run_fusemine(many, "rules", "rollback", 0)
        is_same = exported(many) == empty != full
        run_fusemine(many, "rules", "rollback")
        print(f"a rollback gives the earlier export's bytes: {is_same and exported(many) == full}")


def times_s(words: list[str], runs: int) -> list[float]:
    """The first run, which may compile the modules, is left out."""
    found = []
    for _ in range(runs + 1):
        started_at = time.perf_counter()
        subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)
        found.append(time.perf_counter() - started_at)
    return found[1:]


@app.command("help")
def help_time(runs: int = 15):
    """The time of `fusemine --help`, beside that of a Python that does nothing. The target is 0.3 s."""
    for name, words in {"python": ["-c", ""], "fusemine --help": ["-m", "fusemine", "--help"]}.items():
        found = times_s(words, runs)
        print(f"{name:<16} median {statistics.median(found):.3f} s, slowest of {runs} {max(found):.3f} s")


if __name__ == "__main__":
    app()
