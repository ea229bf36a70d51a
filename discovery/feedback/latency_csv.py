"""Reads the CSV of latencies, as programs and spreadsheets write it. docs/feedback.md has its columns."""

from __future__ import annotations

import csv
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hostutil.errors import FusemineError
from hostutil.text_files import read_text
from opgraph.limits import MAX_TABLE_FILE_BYTES

_SEPARATORS = ",;\t|"
_LINES_FOR_A_TITLE = 100
_US_IN = {"ns": 1e-3, "us": 1.0, "ms": 1e3, "s": 1e6}
_SIDES = ("fused", "unfused")
_COLUMNS = {
    **{name: name for name in ("rule", "model", "node", "dims", "device", "threads", "noise_pct")},
    **{f"{side}_{unit}": side for side in _SIDES for unit in _US_IN},
    "rule_id": "rule",
}
"""By heading."""
_AS_TYPED = ("model", "node")
_EXAMPLE = "rule,device,fused_us,unfused_us,noise_pct"
_NOTHING = ("", "-", "na", "n/a", "#n/a", "nan", "null", "none")
_DECIMAL_COMMA = re.compile(r".*(,(\d{1,2}|\d{4,})(e.*)?|\.\d{3},\d+|(^0|\d{4}),\d+)")
_DECIMAL_POINT = re.compile(r".*(\.(\d{1,2}|\d{4,})(e.*)?|,\d{3}\.\d+|(^0|\d{4})\.\d+)")
"""Numbers whose last mark cannot be one between thousands."""
_LEAST_US, _MOST_US = 1e-6, 1e15
_MOST_THREADS = 1024
_SHOWN_PROBLEMS = 10


@dataclass(frozen=True)
class Row:
    line: int
    rule: str
    model: str
    node: str
    dims: str
    device: str
    threads: int | None
    fused_us: float
    unfused_us: float
    noise: float | None
    """As a fraction."""


@dataclass(frozen=True)
class Sheet:
    rows: tuple[Row, ...]
    unread: tuple[str, ...]
    """The headings of its other columns."""


def read_sheet(path: Path) -> Sheet:
    """Raises `FusemineError`, with the line and the cause of each bad row."""
    lines = read_text(path, "a CSV file", MAX_TABLE_FILE_BYTES).split("\n")
    (header_line, header), *records = _records(path, lines)
    headings = list(map(_heading, header))
    if problem := _problem_with(headings):
        raise refusal(path, {header_line: problem})
    records = [(line, cells) for line, cells in records if list(map(_heading, cells[:9])) != headings[:9]]
    if not records:
        raise refusal(path, {header_line: "there are no rows under this header"})
    # A separator may end every line. If only some have a cell too many, a number may have been cut in two.
    widest = max(len(header), min(len(cells) for _, cells in records))
    known = [{h: c for h, c in zip(headings, cells, strict=False) if h in _COLUMNS} for _, cells in records]
    mark = _decimal_mark(known)
    rows, problems = [], {}
    for (line, cells), named in zip(records, known, strict=True):
        try:
            if len(cells) > widest or any(cells[len(header) :]):
                raise ValueError(
                    f"it has {len(cells)} cells, and the header {len(header)}; "
                    "quote a cell that holds the separator"
                )
            rows.append(_row(line, named, mark))
        except ValueError as error:
            problems[line] = str(error)
    if problems:
        raise refusal(path, problems)
    return Sheet(tuple(rows), tuple(cell for cell in header if cell and _heading(cell) not in _COLUMNS))


def refusal(path: Path, problems: Mapping[int, str]) -> FusemineError:
    """`problems` are by line."""
    lines = [f"{path}:{line}: {problem}" for line, problem in sorted(problems.items())]
    more = [f"... and {len(lines) - _SHOWN_PROBLEMS:,} more."] * (len(lines) > _SHOWN_PROBLEMS)
    return FusemineError("\n".join([*lines[:_SHOWN_PROBLEMS], *more, "Nothing was imported."]))


def _records(path: Path, lines: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    """From the header on, each with its first line. Blank rows and comments are passed over."""
    start, separator = _header_in(path, lines)
    # Only a quote that is never closed can swallow the line that is added here.
    ended = [*(f"{line}\n" for line in lines[start:]), "#"]
    reader = csv.reader(ended, delimiter=separator, skipinitialspace=True)
    line = start + 1
    try:
        for cells in reader:
            if reader.line_num == len(ended) and cells != ["#"]:
                raise csv.Error("a quote is never closed")
            cells = [cell.strip() for cell in cells]
            if any(cells) and not _is_comment(ended[line - start - 1]):
                yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise refusal(path, {line: str(error)}) from None


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#") and not line.lstrip().upper().startswith("#N/A")


def _header_in(path: Path, lines: Sequence[str]) -> tuple[int, str]:
    for at, line in enumerate(lines[:_LINES_FOR_A_TITLE]):
        for separator in _SEPARATORS * (not _is_comment(line)):
            if sum(_heading(cell) in _COLUMNS for cell in line.split(separator)) > 1:
                return at, separator
    raise FusemineError(
        f"{path}: it is neither a Parquet file nor a CSV of latencies, whose header is like {_EXAMPLE}"
    )


def _heading(cell: str) -> str:
    """`Fused (µs)` and `FusedUs` are `fused_us`."""
    spelled = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell).casefold().replace("\u03bc", "u").replace("%", " pct")
    return "_".join(re.findall(r"[^\W_]+", spelled))


def _problem_with(headings: Sequence[str]) -> str:
    columns = Counter(_COLUMNS[heading] for heading in headings if heading in _COLUMNS)
    if twice := [name for name, count in columns.items() if count > 1]:
        return f"the header has two columns for {twice[0]}"
    for side in _SIDES:
        if side not in columns:
            return f"the header has no column {side}_us, nor {side}_ns, {side}_ms or {side}_s"
    if "device" not in columns:
        return "the header has no column device; `local` in it stands for this machine"
    if "rule" not in columns and "node" not in columns:
        return "the header has no column rule, nor model and node, to say what was timed"
    return ""


def _decimal_mark(rows: Sequence[Mapping[str, str]]) -> str:
    """The one that the file's times show. Empty if they show none, or both."""
    times = [cell.lower() for row in rows for heading, cell in row.items() if _COLUMNS[heading] in _SIDES]
    marks = {",": _DECIMAL_COMMA, ".": _DECIMAL_POINT}
    shown = [mark for mark, pattern in marks.items() if any(map(pattern.fullmatch, times))]
    return shown[0] if len(shown) == 1 else ""


def _row(line: int, cells: Mapping[str, str], mark: str) -> Row:
    cells = {heading: cell if heading in _AS_TYPED else _plain(cell) for heading, cell in cells.items()}
    given = {_COLUMNS[heading]: cell for heading, cell in cells.items() if cell.casefold() not in _NOTHING}
    if not given.keys() & {"rule", "node"}:
        raise ValueError("it names neither a rule nor a node")
    if "node" in given and "model" not in given:
        raise ValueError("a node needs its model")
    for column in ("device", *_SIDES):
        if column not in given:
            raise ValueError(f"its {column}{' time' * (column in _SIDES)} is missing")
    fused_us, unfused_us = (
        _time_us(heading, cell, mark)
        for side in _SIDES
        for heading, cell in cells.items()
        if _COLUMNS[heading] == side
    )
    threads = _number("threads", given["threads"], mark) if "threads" in given else None
    if threads is not None and not (threads.is_integer() and 1 <= threads <= _MOST_THREADS):
        raise ValueError(f"threads is {given['threads']!r}; give a whole number from 1 to {_MOST_THREADS:,}")
    percent = given.get("noise_pct", "").strip("±% ").replace(",", ".")
    return Row(
        line=line,
        rule=given.get("rule", ""),
        model=given.get("model", ""),
        node=given.get("node", ""),
        dims=given.get("dims", ""),
        device=given["device"],
        threads=None if threads is None else int(threads),
        fused_us=fused_us,
        unfused_us=unfused_us,
        noise=_number("noise_pct", percent, ".") / 100 if percent else None,
    )


def _plain(cell: str) -> str:
    """Without full-width characters, and with one space for any run of blanks."""
    return " ".join(unicodedata.normalize("NFKC", cell).split())


def _time_us(heading: str, cell: str, mark: str) -> float:
    time_us = _number(heading, cell, mark) * _US_IN[heading.partition("_")[2]]
    if not _LEAST_US <= time_us <= _MOST_US:
        raise ValueError(f"{heading} is {cell!r}, which no run can take; give a time above 0")
    return float(f"{time_us:.12g}")  # So that 0.0123 ms and 12.3 us are the same.


def _number(heading: str, cell: str, mark: str) -> float:
    if "," in cell and not mark:
        raise ValueError(
            f"{heading} is {cell!r}, whose comma may mark decimals or thousands; write it without"
        )
    between_thousands = ". '\u2019" if mark == "," else ", '\u2019"
    grouped = re.match(rf"\+?\d{{1,3}}([{between_thousands}]\d{{3}})+(?!\d)", cell)
    digits = re.sub(r"\D", "", grouped[0]) + cell[grouped.end() :] if grouped else cell
    try:
        number = float(digits.replace(",", ".") if mark == "," else digits)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f"{heading} is {cell!r}; give a positive number, without a unit")
    return number
