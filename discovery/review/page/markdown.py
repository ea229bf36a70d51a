"""Puts text from models, rules and people into Markdown, where it stays text."""

from __future__ import annotations

import re

_MAX_SPAN_CHARS = 400


def visible(text: str) -> str:
    """With escapes for the characters that a page cannot show, or that would reorder it."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shortened(text: str, chars: int) -> str:
    return text if len(text) <= chars else f"{text[: chars - 3]}..."


def span(value: object, chars: int = _MAX_SPAN_CHARS) -> str:
    """A code span."""
    text = visible(re.sub(r"[`\s]+", " ", str(value)).strip())
    return f"`{shortened(text, chars) or '?'}`"


def escaped(text: str) -> str:
    """Sentences, in which no sign is markup."""
    return re.sub(r"[^\w ,;]|_", lambda sign: f"&#{ord(sign[0])};", visible(" ".join(text.split())))


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
