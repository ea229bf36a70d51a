"""The starter rules that come with fusemine."""

from fusemine.workspace import shipped
from rule_export.language.ast import Rule
from rule_export.lint.check import load_rules


def starter_rules() -> list[Rule]:
    """For every target."""
    return [rule for file in sorted(shipped.RULES.glob("*.rules")) for rule in load_rules(file)]
