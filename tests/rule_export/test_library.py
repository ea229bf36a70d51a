import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from opgraph.errors import FusemineError
from rule_export.check import load_rules
from rule_export.exporters import export
from rule_export.library import Library
from rule_export.parser import parse_rules
from tests.rule_export.cases import EXAMPLE, rule

RULES = parse_rules(EXAMPLE)
RECORD = {"who": "ada", "why": "approved"}


@pytest.fixture
def library(tmp_path):
    return Library(tmp_path / "workspace" / "library.rules")


def test_each_change_is_a_version_that_can_be_read_again(library):
    assert (library.rules(), library.version()) == ([], 0)
    assert library.change(add=RULES, who="ada", why="two\nrule x for cpu {", run="abc") == 1
    assert library.change(add=RULES, **RECORD) == 1
    assert library.change(remove={RULES[0].id}, **RECORD) == 2
    assert library.rules() == RULES[1:]
    first = library.history / "000001.rules"
    assert load_rules(first) == RULES
    record = dict(line[2:].split(": ", 1) for line in first.read_text().splitlines()[:5])
    assert list(record) == ["version", "when", "who", "why", "run"]
    assert json.loads(record["why"]) == "two\nrule x for cpu {"


def test_writers_at_once_lose_nothing(library):
    rules = [rule("any -> any", f"ops < {3 + n}") for n in range(12)]
    with ThreadPoolExecutor(4) as pool:
        versions = list(pool.map(lambda each: library.change(add=[each], **RECORD), rules))
    assert sorted(versions) == list(range(1, 13))
    assert {each.id for each in library.rules()} == {each.id for each in rules}


def test_a_failed_write_leaves_the_library_as_it_was(library, monkeypatch):
    library.change(add=RULES[:1], **RECORD)

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(FusemineError, match="No space left"):
        library.change(add=RULES, **RECORD)
    assert (library.rules(), library.version()) == (RULES[:1], 1)
    assert not list(library.path.parent.rglob("*.draft"))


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
