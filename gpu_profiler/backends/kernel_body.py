"""The part of a kernel's source that is its own."""

from __future__ import annotations

from kernelgen.ir.render import describe
from opgraph.fusion.group import Group


def body_of(source: str, group: Group) -> str:
    """Our generators put their helpers first, and then describe the group. Any other source stays whole."""
    return source[max(source.rfind("\n".join(describe(group))), 0) :]
