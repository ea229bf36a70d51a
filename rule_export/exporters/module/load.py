"""Imports the text of a module that was just written, as its user would."""

from __future__ import annotations

import importlib.util
import sys
from types import ModuleType

from hostutil.scratch import scratch_folder
from opgraph.fusion.group import digest


def module_of(text: str) -> ModuleType:
    with scratch_folder() as folder:
        path = folder / f"fusion_rules_{digest(text)}.py"
        path.write_text(text, encoding="utf-8")
        spec = importlib.util.spec_from_file_location(path.stem, path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        sys.modules[spec.name] = module  # Inductor pickles its passes into its cache key.
        spec.loader.exec_module(module)
    return module
