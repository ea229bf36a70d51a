"""The starter rules that come with fusemine."""

from fusemine import shipped
from rule_export.check import load_rules
from rule_export.rules import Rule


def starter_rules() -> list[Rule]:
    """For every target."""
    return [rule for file in sorted(shipped.RULES.glob("*.rules")) for rule in load_rules(file)]
