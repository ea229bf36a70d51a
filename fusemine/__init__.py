"""Finds operator-fusion rules by measurement, and applies them to ONNX models."""

from importlib import import_module
from typing import TYPE_CHECKING

from hostutil.errors import FusemineError

if TYPE_CHECKING:
    from fusemine.api.apply import Applied, apply
    from fusemine.api.discover import Discovered, discover
    from fusemine.approval.rules_in_use import load_rules
    from rule_export.language.ast import Rule

__all__ = ["Applied", "Discovered", "FusemineError", "Rule", "apply", "discover", "load_rules"]

# Each is imported at its first use, so that the command line starts quickly.
_HOMES = {
    "Applied": "fusemine.api.apply",
    "Discovered": "fusemine.api.discover",
    "Rule": "rule_export.language.ast",
    "apply": "fusemine.api.apply",
    "discover": "fusemine.api.discover",
    "load_rules": "fusemine.approval.rules_in_use",
}

if not TYPE_CHECKING:  # A type checker would take any misspelled name for an attribute.

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'fusemine' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
