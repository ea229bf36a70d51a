"""Times the gates on one rule and on 40, each from a cold cache, and checks a rollback's bytes.

    python benchmarks/gates.py [--rules 40] [--labels FILE.parquet]

The rules are the candidates of `discover --budget 0`, and then starter rules and others to make up the count.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fusemine.workspace.starter_rules import starter_rules
from rule_export.language.parser import parse_rules
from rule_export.language.printer import format_rules

_MORE = ("Sigmoid(x)", "Tanh(x)", "Erf(x)", "Sqrt(x)", "Neg(x)", "Div(x, y)", "Relu(x)", "Mul(x, Sigmoid(x))")


def fusemine(workspace: Path, *words: object) -> object:
    command = [sys.executable, "-m", "fusemine", *map(str, words), "--workspace", str(workspace), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout)


def queued(workspace: Path, wanted: int) -> list[str]:
    ids = [item["id"] for item in fusemine(workspace, "rules", "list")]
    more = parse_rules(
        "".join(f"rule r{n} for cpu {{ pattern {p} rewrite fuse }}" for n, p in enumerate(_MORE))
    )
    more = [rule for rule in (*more, *starter_rules()) if rule.target == "cpu" and rule.id not in ids]
    if more := more[: max(wanted - len(ids), 0)]:
        (file := workspace / "more.rules").write_text(format_rules(more))
        fusemine(workspace, "rules", "propose", file)
    return [*ids, *(rule.id for rule in more)][:wanted]


def gated(source: Path, workspace: Path, ids: list[str]) -> None:
    shutil.copytree(source, workspace, ignore=shutil.ignore_patterns("cache"))
    started_at = time.monotonic()
    decided = fusemine(workspace, "rules", "approve", *ids)
    took_s = time.monotonic() - started_at
    passed = sum(item["status"] == "approved" for item in decided)
    print(f"gates on {len(ids)} from a cold cache: {took_s:.0f} s; {passed} passed", flush=True)


def exported(workspace: Path) -> bytes:
    fusemine(workspace, "export", "-o", workspace / "out.rules")
    return (workspace / "out.rules").read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rules", type=int, default=40)
    parser.add_argument("--labels", type=Path, help="by default, the shipped ones")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        source, one, many = (Path(folder, name) for name in ("source", "one", "many"))
        if arguments.labels:
            fusemine(source, "labels", "import", arguments.labels)
        fusemine(source, "discover", "--target", "cpu", "--budget", 0)
        ids = queued(source, arguments.rules)
        empty = exported(source)
        gated(source, one, ids[:1])
        gated(source, many, ids)
        full = exported(many)
        fusemine(many, "rules", "rollback", 0)
        is_same = exported(many) == empty != full
        fusemine(many, "rules", "rollback")
        print(f"a rollback gives the earlier export's bytes: {is_same and exported(many) == full}")


if __name__ == "__main__":
    main()
