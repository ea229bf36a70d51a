"""Rule files as people save and type them, and at the limits."""

import re

import pytest

from fusemine.workspace import shipped
from hostutil.errors import FusemineError
from hostutil.text_files import read_text
from opgraph.limits import MAX_CONDITIONS, MAX_RULE_FILE_BYTES, MAX_RULES
from rule_export.language.diagnostics import RuleError
from rule_export.language.parser import parse_rules
from rule_export.lint.check import check_text
from tests.rule_export.cases import EXAMPLE, rule

TEXT = f"""format 1
{EXAMPLE}
rule gemm for cpu {{ pattern FusedGemm(x, w, none, activation=Relu, transB=1) rewrite keep }}
rule clip for cpu {{ pattern c = Cast(x, to=f16); Clip(Pow(c, const), -inf, 6) rewrite fuse }}
rule whole for cuda {{ pattern attention rewrite fuse }}
rule both for cpu {{
  pattern matmul || matmul  guard saved_share > 5% and family == batched_matmul  rewrite batch
  evidence {{ labels 9 gain 2 us at bytes_saved = 1 MiB peak 2 KiB to 1 KiB range ops 1 .. 4 weight 2 }}
}}
"""


def meanings(text):
    return [(each.id, each.priority, each.evidence) for each in parse_rules(text)]


def read(path):
    return read_text(path, "a rule file", MAX_RULE_FILE_BYTES)


@pytest.mark.parametrize("recase", [str.upper, str.lower, str.title, str.swapcase])
def test_letter_case_changes_no_rule(recase):
    assert meanings(recase(TEXT)) == meanings(TEXT)


def test_the_starter_rules_keep_their_ids_in_capitals():
    text = (shipped.RULES / "cpu.rules").read_text()
    capitals = re.sub(r'"[^"]*"|\w+\(|(\w+)', lambda found: found[0].upper() if found[1] else found[0], text)
    assert meanings(capitals) == meanings(text)


def test_case_tells_an_op_from_its_class_and_one_value_from_another():
    assert rule("Conv(x, w)").id != rule("conv(x, w)").id
    assert rule("MATMUL(x)").id == rule("matmul(x)").id
    assert rule("CONV(x, w, group=1)").id == rule("Conv(x, w, group=1)").id
    with pytest.raises(RuleError, match="'CONV' could be 'Conv' or 'conv'"):
        rule("CONV(x, w)")
    assert rule("Mul(x, X)").id == rule("Mul(a, b)").id


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = f"# größer\n{TEXT}\ufeff".replace(" ", "\t").replace("\n", "\u00a0\n\n")
    (tmp_path / "a.rules").write_text(text, encoding, newline="\r\n")
    assert parse_rules(read(tmp_path / "a.rules")) == parse_rules(TEXT)


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"\n# gr\xf6\xdfer", "a.rules:2: it is not UTF-8"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"#" * (MAX_RULE_FILE_BYTES + 1), "over 8 MiB"),
    ],
    ids=["Latin-1", "pointer", "large"],
)
def test_a_file_that_cannot_be_rules_is_named(tmp_path, data, complaint):
    (tmp_path / "a.rules").write_bytes(data)
    with pytest.raises(FusemineError, match=complaint):
        read(tmp_path / "a.rules")


def test_each_limit_is_named():
    with pytest.raises(RuleError, match="more than 256 conditions"):
        rule("Exp(x)", " and ".join(["ops > 0"] * (MAX_CONDITIONS + 1)))
    with pytest.raises(RuleError, match="500 operands"):
        rule(f"Sum({', '.join('x' * 500)})")
    with pytest.raises(RuleError, match="at most 10,000 rules"):
        parse_rules("rule a for cpu {}" * (MAX_RULES + 1))


def test_a_flood_of_errors_is_cut_short():
    problems = check_text(f"rule a for cpu {{ pattern {'x' * 100_000}(x) rewrite fuse }}" * 2).problems
    assert max(len(str(problem)) for problem in problems) < 1000
    problems = check_text("rule a for cpu { pattern Epx(x) rewrite fuse }\n" * 200).problems
    assert len(problems) == 100 and "first 100" in problems[-1].message
