"""Finds operator-fusion rules by measurement, and applies them to ONNX models."""

from importlib import import_module
from typing import TYPE_CHECKING

from opgraph.errors import FusemineError

if TYPE_CHECKING:
    from fusemine.applying import Applied, apply
    from fusemine.discovering import Discovered, discover
    from fusemine.rulebook import load_rules
    from rule_export.rules import Rule

__all__ = ["Applied", "Discovered", "FusemineError", "Rule", "apply", "discover", "load_rules"]

# Each is imported at its first use, so that the command line starts quickly.
_HOMES = {
    "Applied": "fusemine.applying",
    "Discovered": "fusemine.discovering",
    "Rule": "rule_export.rules",
    "apply": "fusemine.applying",
    "discover": "fusemine.discovering",
    "load_rules": "fusemine.rulebook",
}

if not TYPE_CHECKING:  # A type checker would take any misspelled name for an attribute.

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'fusemine' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
