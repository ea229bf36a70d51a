import re
from pathlib import Path

import pytest

from featurize.features import FEATURES
from hostutil.errors import FusemineError
from rule_export.language.ast import Condition, MergePattern, Rule
from rule_export.language.diagnostics import RuleError
from rule_export.language.parser import parse_rules
from rule_export.language.printer import format_rules
from rule_export.lint.check import check_text, load_rules
from tests.rule_export.cases import EXAMPLE, rule

PROBLEMS = Path(__file__).parent / "problems"
DOCS = Path(__file__).parents[3] / "docs" / "rules.md"


def test_the_example_parses_and_prints_as_written():
    rules = parse_rules(EXAMPLE)
    assert rules[0].guard == (Condition("dtype", "==", "f16"), Condition("bytes_saved", ">=", 4096))
    merge = MergePattern("pointwise", "reduce")
    assert rules[1] == Rule("into_reduce", "cpu", merge, (Condition("recompute", "<=", 1),), "fuse", 60)
    assert format_rules(rules) == f"format 1\n\n{EXAMPLE}"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + EXAMPLE.replace("\n", "\r\n"),
        EXAMPLE.replace(" ", "\t"),
        EXAMPLE.replace("\n", " # rule {\n"),
        EXAMPLE.replace("\n", " // or }\n"),
        " ".join(EXAMPLE.split()).replace("4 KiB", "4KiB").replace(" -> ", "->"),
        f"# a comment\nformat 1\n{EXAMPLE}",
    ],
)
def test_layout_does_not_matter(text):
    assert parse_rules(text) == parse_rules(EXAMPLE)


def test_keywords_may_name_rules_and_values():
    assert rule("gain = Mul(weight, range); Exp(gain)", name="guard").id == rule("Exp(Mul(a, b))").id


def test_the_id_ignores_spelling_and_everything_but_what_the_rule_does():
    plain = rule("Mul(x, Sigmoid(x))", "bytes_saved >= 4096 and saved_share > 0.07")
    respelled = rule(
        "s = Sigmoid(a); Mul(a, s)", "saved_share > 7% and bytes_saved >= 4 KiB",
        name="other", priority=1, evidence="labels 9",
    )  # fmt: skip
    assert plain.id == respelled.id
    assert rule("layout || reduce").id == rule("reduce || layout").id
    different = [
        rule("Mul(x, Sigmoid(x))"),
        rule("Mul(y, Sigmoid(x))"),
        rule("Mul(x, Sigmoid(x))", target="cuda"),
        rule("Mul(x, Sigmoid(x))", rewrite="keep"),
        rule("Mul(x, Sigmoid(x))", "ops > 1"),
        rule("Mul(x, Sigmoid(x))", "ops >= 1"),
        rule("layout -> reduce"),
        rule("reduce -> layout"),
    ]
    assert len({each.id for each in different}) == len(different)


def test_ids_stay_the_same_between_versions_since_approvals_bind_to_them():
    assert [each.id for each in parse_rules(EXAMPLE)] == ["194135312e02", "0198ad06f115"]


@pytest.mark.parametrize("path", sorted(PROBLEMS.rglob("*.rules")), ids=lambda path: path.stem)
def test_problems_are_reported_as_in_the_file_beside(path):
    report = check_text(path.read_text(), path.name)
    assert "".join(f"{problem}\n" for problem in report.problems) == path.with_suffix(".txt").read_text()


def test_errors_stop_a_file_from_loading_and_warnings_do_not():
    assert len(load_rules(PROBLEMS / "meaning" / "overlap.rules")) == 6
    with pytest.raises(RuleError, match=r"never\.rules:1:\d+: the guard can never hold"):
        load_rules(PROBLEMS / "meaning" / "never.rules")


def test_files_that_are_not_rule_text_are_named(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"\x08\xff\xfe")
    for path in (tmp_path / "model.onnx", tmp_path / "missing", tmp_path):
        with pytest.raises(FusemineError, match=re.escape(str(path))):
            load_rules(path)


def test_deep_nesting_is_refused():
    with pytest.raises(RuleError, match="nested more than 64 deep"):
        rule("Exp(" * 2000 + "x" + ")" * 2000)
    with pytest.raises(RuleError, match="2000 ops"):
        rule("; ".join(["Exp(x)"] * 2000))


def test_the_docs_list_every_feature_and_their_rules_are_valid():
    text = DOCS.read_text()
    rows = [f"- `{f.name}` ({f.unit}): {f.meaning}" for f in FEATURES.values()]
    assert "\n".join(rows) + "\n<!-- end -->" in text
    examples = re.findall(r"```rules\n(.*?)```", text, re.DOTALL)
    assert examples
    assert [problem for example in examples for problem in check_text(example).errors] == []
