"""Reads the CSV of latencies: its columns, their units, and what is wrong with each line."""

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
_MOST_HEADER_CHARS = 4096
_US_IN = {"ns": 1e-3, "us": 1.0, "ms": 1e3, "s": 1e6}
_SIDES = ("fused", "unfused")
_COLUMNS = {
    **{name: name for name in ("rule", "model", "node", "dims", "device", "threads", "noise_pct")},
    **{f"{side}_{unit}": side for side in _SIDES for unit in _US_IN},
    "rule_id": "rule",
}
"""By heading."""
_AS_TYPED = ("model", "node")
_NO_HEADER = (
    "this is not the header of a CSV of latencies, such as rule,device,fused_us,unfused_us,noise_pct; "
    "if it is a title, delete the line or start it with #"
)
_COMMENT = re.compile(r"\s*#(?!N/A)", re.IGNORECASE)
_NOTHING = ("", "-", "na", "n/a", "#n/a", "nan", "null", "none")
_THOUSANDS_OR_DECIMALS = re.compile(r"\+?[1-9]\d{0,2},\d{3}")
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
    (header_line, header), *records = list(_records(path)) or [(1, [])]
    headings = list(map(_heading, header))
    if problem := _problem_with(headings):
        raise refusal(path, {header_line: problem})
    records = [(line, cells) for line, cells in records if cells != header]
    if not records:
        raise refusal(path, {header_line: "there are no rows under this header"})
    known = [{h: c for h, c in zip(headings, cells, strict=False) if h in _COLUMNS} for _, cells in records]
    in_doubt = _marks_in_doubt([c for named in known for h, c in named.items() if _COLUMNS[h] in _SIDES])
    rows, problems = [], {}
    for (line, cells), named in zip(records, known, strict=True):
        try:
            if len(cells) > len(header):
                raise ValueError(
                    f"it has {len(cells)} cells, and the header {len(header)}; "
                    "quote a cell that holds the separator, and end no line with one"
                )
            rows.append(_row(line, named, in_doubt))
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


def _records(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The header and the rows, each with its first line. Blank rows and comments are passed over."""
    text = read_text(path, "a CSV file", MAX_TABLE_FILE_BYTES)
    lines = ["\n" if _COMMENT.match(line) else f"{line}\n" for line in text.split("\n")]
    line = next((at for at, each in enumerate(lines, start=1) if each.strip()), 0)
    if not line:
        raise FusemineError(f"{path}: it is empty, so it is neither a Parquet file nor a CSV of latencies")
    try:
        dialect = csv.Sniffer().sniff(lines[line - 1][:_MOST_HEADER_CHARS], _SEPARATORS)
    except csv.Error:
        raise refusal(path, {line: _NO_HEADER}) from None
    reader = csv.reader(lines, delimiter=dialect.delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise refusal(
            path, {line: f"a quote is never closed, or a cell goes on after it ({error})"}
        ) from None


def _heading(cell: str) -> str:
    """`Fused (µs)` and `FusedUs` are `fused_us`."""
    spelled = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell).casefold().replace("\u03bc", "u").replace("%", " pct")
    return "_".join(re.findall(r"[^\W_]+", spelled))


def _problem_with(headings: Sequence[str]) -> str:
    columns = Counter(_COLUMNS[heading] for heading in headings if heading in _COLUMNS)
    if columns.total() < 2:
        return _NO_HEADER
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


def _marks_in_doubt(times: Sequence[str]) -> bool:
    """1,250 is a decimal only beside a time like 48,2, and 1.250 only where no time has a comma."""
    with_comma = [cell for cell in times if "," in cell]
    only_doubtful = all(map(_THOUSANDS_OR_DECIMALS.fullmatch, with_comma))
    return bool(with_comma) and (only_doubtful or any("." in cell for cell in times))


def _row(line: int, cells: Mapping[str, str], in_doubt: bool) -> Row:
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
        _time_us(heading, cell, in_doubt)
        for side in _SIDES
        for heading, cell in cells.items()
        if _COLUMNS[heading] == side
    )
    threads = _number("threads", given["threads"]) if "threads" in given else None
    if threads is not None and not (threads.is_integer() and 1 <= threads <= _MOST_THREADS):
        raise ValueError(f"threads is {given['threads']!r}; give a whole number from 1 to {_MOST_THREADS:,}")
    percent = given.get("noise_pct", "").strip("±% ")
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
        noise=_number("noise_pct", percent) / 100 if percent else None,
    )


def _plain(cell: str) -> str:
    """Without full-width characters, and with one space for any run of blanks."""
    return " ".join(unicodedata.normalize("NFKC", cell).split())


def _time_us(heading: str, cell: str, in_doubt: bool) -> float:
    if in_doubt and _THOUSANDS_OR_DECIMALS.fullmatch(cell.replace(".", ",")):
        raise ValueError(
            f"{heading} is {cell!r}, which may mark decimals or thousands; "
            "write every time with a decimal point, and nothing between thousands"
        )
    time_us = _number(heading, cell) * _US_IN[heading.partition("_")[2]]
    if not _LEAST_US <= time_us <= _MOST_US:
        raise ValueError(f"{heading} is {cell!r}, which no run can take; give a time above 0")
    return float(f"{time_us:.12g}")  # So that 0.0123 ms and 12.3 us are the same.


def _number(heading: str, cell: str) -> float:
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(
            f"{heading} is {cell!r}; give a positive number, without a unit or a mark between thousands"
        )
    return number
