import itertools
import json
import multiprocessing
import os
import re
import signal
import subprocess
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from fusemine.workspace.workspace import Workspace
from hostutil.errors import FusemineError
from rule_export.exporters.registry import export
from rule_export.language.parser import parse_rules
from rule_export.language.printer import format_rules
from rule_export.library.library import Library
from rule_export.lint.check import load_rules
from tests.rule_export.cases import EXAMPLE, rule

RULES = parse_rules(EXAMPLE)
RECORD = {"who": "ada", "why": "approved"}


@pytest.fixture
def library(tmp_path):
    return Library(tmp_path / "workspace" / "library.rules")


def numbered(n):
    return replace(rule("any -> any", f"ops < {3 + n}"), name=f"r{n:02}")


def ids(rules):
    return sorted(each.id for each in rules)


def test_each_change_is_a_version_that_can_be_restored(library):
    assert (library.rules(), library.version()) == ([], 0)
    assert library.change(add=RULES, who="ada", why="two\nrule x for cpu {", run="abc") == 1
    first = library.path.read_bytes()
    assert library.change(add=RULES, **RECORD) == 1
    assert library.change(remove={RULES[0].id}, **RECORD) == 2
    assert library.rules() == RULES[1:]
    assert library.rollback("1", who="bob") == library.rollback("v1", who="bob") == 3
    assert library.path.read_bytes() == first
    one, two, three = library.versions()
    assert (one.who, one.why, one.run) == ("ada", "two\nrule x for cpu {", "abc")
    assert (sorted(one.added), two.removed, three.added) == (ids(RULES), (RULES[0].id,), (RULES[0].id,))
    assert ids(load_rules(library.history / one.file_name)) == ids(RULES)
    library.rollback("0", who="bob")
    assert library.rules() == []


@pytest.mark.parametrize("name", ["2", "-1", "", "1.5", "../library"])
def test_an_unknown_version_changes_nothing(library, name):
    library.change(add=RULES, **RECORD)
    with pytest.raises(FusemineError, match="has no version"):
        library.rollback(name, who="ada")
    assert library.version() == 1


def test_hand_edits_are_kept_and_become_a_version(library):
    library.change(add=[numbered(1), numbered(3)], **RECORD)
    text = library.path.read_text().replace("rule r03", "# For the decoder.\nrule r03")
    library.path.write_text(text.replace("priority 50", "priority 7  # Last.", 1), encoding="utf-16")
    library.change(add=[numbered(2)], **RECORD)
    assert re.findall(r"#.*|r\d\d", library.path.read_text()) == [
        "r01",
        "# Last.",
        "r02",
        "# For the decoder.",
        "r03",
    ]
    assert [(v.kind, v.changed) for v in library.versions()][1] == ("outside", (numbered(1).id,))


def test_rules_that_share_a_line_can_be_changed(library):
    library.path.parent.mkdir()
    library.path.write_text(" ".join(format_rules(map(numbered, range(3))).split()))
    library.change(remove={numbered(1).id}, **RECORD)
    assert library.rules() == [numbered(0), numbered(2)]


def test_a_damaged_library_can_be_rolled_back_and_is_not_lost(library):
    library.change(add=RULES, **RECORD)
    library.path.write_text("<<<<<<< HEAD\n")
    with pytest.raises(FusemineError, match=r"library\.rules:1:1"):
        library.change(add=[numbered(1)], **RECORD)
    library.rollback(None, who="ada")
    assert ids(library.rules()) == ids(RULES)
    assert library.versions()[1].text == "<<<<<<< HEAD\n"


def test_a_history_from_before_the_first_release_is_refused_and_the_rules_stay(library):
    library.history.mkdir(parents=True)
    for number, rules in ((1, RULES), (2, RULES[1:])):
        record = (
            f'# version: {number}\n# when: "2026-01-02T03:04:05+00:00"\n# who: "ada"\n# why: "x"\n# run: ""\n'
        )
        for path in (library.history / f"{number:06}.rules", library.path):
            path.write_text(record + format_rules(rules))
    with pytest.raises(FusemineError, match=r"\.rules: has format 1, from before the first release"):
        library.change(add=RULES, **RECORD)
    assert library.rules() == RULES[1:]
    library.history.rename(library.history.with_name("away"))
    assert library.change(add=RULES, **RECORD) == 2
    assert ids(library.rules()) == ids(RULES)


def test_two_branches_merge_in_git_and_each_version_can_be_restored(library):
    def git(*words):
        identity = ("-c", "user.name=ada", "-c", "user.email=ada@example.com", "-c", "commit.gpgsign=false")
        subprocess.run(["git", *identity, *words], cwd=library.path.parent, check=True, capture_output=True)

    def commit(*numbers):
        library.change(add=map(numbered, numbers), **RECORD)
        git("add", "-A")
        git("commit", "-m", "change")

    Workspace.at(library.path.parent).create()
    git("init", "-b", "ours")
    commit(2, 4)
    git("branch", "theirs")
    commit(1)
    git("checkout", "theirs")
    commit(5)
    git("merge", "ours", "-m", "merge")
    assert library.rules() == [numbered(n) for n in (1, 2, 4, 5)]
    assert [version.number for version in library.versions()] == [1, 2, 2, 3]
    with pytest.raises(FusemineError, match="merged branches"):
        library.rollback("2", who="ada")
    wanted = library.versions()[1]
    assert library.rollback(wanted.name, who="ada") == 4
    assert library.rules() == wanted.rules()


def in_a_process(job, *arguments):
    process = multiprocessing.get_context("fork").Process(target=job, args=arguments)
    process.start()
    return process


def add_one_by_one(library, numbers):
    for number in numbers:
        library.change(add=[numbered(number)], **RECORD)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_writers_at_once_lose_nothing(library):
    for writer in [in_a_process(add_one_by_one, library, range(first, 12, 3)) for first in range(3)]:
        writer.join()
    assert library.rules() == [numbered(n) for n in range(12)]
    assert [(v.number, len(v.added)) for v in library.versions()] == [(n, 1) for n in range(1, 13)]


def add_until(library, step, fault):
    """`fault` strikes at that one of the calls that put something on disk."""
    steps = itertools.count()

    def faulty(real):
        return lambda *given: fault() if next(steps) == step else real(*given)

    with mock.patch("os.fsync", faulty(os.fsync)), mock.patch.object(Path, "replace", faulty(Path.replace)):
        add_one_by_one(library, [1])


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def full_disk():
    raise OSError(28, "No space left on device")


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("fault", [kill, full_disk])
@pytest.mark.parametrize("step", range(7))
def test_a_write_that_is_cut_short_happens_whole_or_not_at_all(library, step, fault):
    add_one_by_one(library, [0])
    if fault is kill:
        (writer := in_a_process(add_until, library, step, fault)).join()
        is_written = step > 4
        assert writer.exitcode == -signal.SIGKILL
    elif is_written := step in (2, 5, 6):
        add_until(library, step, fault)
    else:
        with pytest.raises(FusemineError, match="No space left"):
            add_until(library, step, fault)
    assert len(library.rules()) == library.version() == 1 + is_written
    add_one_by_one(library, [2])
    assert [version.kind for version in library.versions()] == ["approve"] * (2 + is_written)
    assert len(list(library.path.parent.rglob("*"))) == len(["rules", "history", "lock"]) + library.version()


def test_a_newer_library_is_refused_and_left_alone(library):
    library.path.parent.mkdir()
    library.path.write_text("format 2\nsomething new")
    with pytest.raises(FusemineError, match="upgrade fusemine"):
        library.change(add=RULES, **RECORD)
    assert library.path.read_text() == "format 2\nsomething new"


def test_the_rules_export_reads_back(tmp_path):
    export(RULES, "rules", tmp_path / "out")
    assert load_rules(tmp_path / "out") == RULES


def test_the_json_export_defines_the_features_that_it_uses(tmp_path):
    clip = rule("Clip(x, -inf, _)", evidence="gain 1 us at elements = 8 range ops 1 .. 1")
    export([*RULES, clip], "json", tmp_path / "out")
    document = json.loads((tmp_path / "out").read_text())
    assert (document["format"], document["version"]) == ("fusemine-rules", 1)
    assert set(document["features"]) == {"dtype", "bytes_saved", "recompute", "elements", "ops"}
    swiglu, merge, clipped = document["rules"]
    assert swiglu["id"] == RULES[0].id
    assert swiglu["guard"][1] == {"feature": "bytes_saved", "comparison": ">=", "value": 4096}
    assert [step["op"] for step in swiglu["pattern"]["ops"]] == ["Sigmoid", "Mul", "Mul"]
    assert merge["pattern"] == {"kind": "merge", "classes": ["pointwise", "reduce"]}
    assert clipped["pattern"]["ops"][0]["operands"] == [
        {"value": "v0"},
        {"constant": "-inf"},
        {"placeholder": "_"},
    ]


def test_exports_keep_attention_and_all_of_its_evidence(tmp_path):
    attention = rule("attention", evidence='peak 24 MiB to 1.5 MiB note "without Tensor Cores"')
    export([attention], "rules", tmp_path / "text")
    assert 'peak   24 MiB to 1.5 MiB\n    note   "without Tensor Cores"' in (tmp_path / "text").read_text()
    export([attention], "json", tmp_path / "json")
    [entry] = json.loads((tmp_path / "json").read_text())["rules"]
    assert entry["pattern"] == {"kind": "attention"}
    kept = [entry["evidence"][key] for key in ("unfused_peak_bytes", "fused_peak_bytes", "note")]
    assert kept == [24 << 20, 3 << 19, "without Tensor Cores"]


@pytest.mark.parametrize(("name", "path"), [("yaml", "out"), ("json", "missing/out"), ("json", ".")])
def test_an_export_that_cannot_be_written_says_so(tmp_path, name, path):
    with pytest.raises(FusemineError, match=r"yaml|cannot write|folder"):
        export(RULES, name, tmp_path / Path(path))
    assert not list(tmp_path.iterdir())
