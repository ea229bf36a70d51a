"""The data that comes with fusemine: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_DATA = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent / "data"

ZOO = _DATA / "zoo"
LABELS = _DATA / "labels"
RULES = _DATA / "rules"


def label_files() -> list[Path]:
    return sorted(LABELS.glob("*.parquet"))
