"""Turns inline PTX into calls of `run_ptx`, so that the text and its list of operands are both tested."""

import re

_STATEMENT = re.compile(r'\basm(?: volatile)?\((\w+ )?"([^"]*)"(.*?)\);', re.DOTALL)
_CONSTRAINT = re.compile(r'"[=+]?[a-z]"\(([^()]*)\)')


def _as_call(statement):
    """A macro may give the instruction's name, before the quoted text."""
    named, text, lists = statement.groups()
    name, _, listed = text.removesuffix(";").partition(" ")
    values = _CONSTRAINT.findall(lists)
    terms = (values[int(term[1:])] if "%" in term else term for term in re.findall(r"%?\d+", listed))
    arguments = [named or f'"{name}"', *(f"operand({term})" for term in terms)]
    return f"ptx({', '.join(arguments)});"


def with_ptx_as_calls(source):
    return _STATEMENT.sub(_as_call, source)
