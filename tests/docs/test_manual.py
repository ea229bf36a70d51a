"""The manual is current, short, and points only at things that exist."""

import re
from pathlib import Path

import onnx
import pytest

from docs.generate_tables import PAGES, with_current_tables

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *PAGES]
MAX_WORDS = 19_000

each_page = pytest.mark.parametrize(
    "page",
    [*MANUAL, ROOT / "CHANGELOG.md", ROOT / "kernelgen" / "README.md", ROOT / "data" / "zoo" / "README.md"],
    ids=lambda page: str(page.relative_to(ROOT)),
)
FOLDERS = [each.parent.name for each in ROOT.glob("*/__init__.py")] + ["benchmarks", "data", "docs"]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_generated_tables_are_current(page):
    text = page.read_text()
    assert text == with_current_tables(text), "run `python -m docs.generate_tables`"


@each_page
def test_links_and_their_anchors_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_the_source_paths_that_it_names_exist(page):
    paths = re.findall(rf"(?<![\w./-])(?:{'|'.join(FOLDERS)})/[\w./-]*[\w/]", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_pages_that_the_source_names_exist():
    sources = [
        file for folder in FOLDERS for file in (ROOT / folder).rglob("*") if file.suffix in (".py", ".h")
    ]
    named = {page for file in sources for page in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named and {page for page in named if not (ROOT / page).exists()} == set()


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in PAGES} <= set(re.findall(r"docs/[\w-]+\.md", prose(MANUAL[0])))


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= MAX_WORDS


def test_the_worked_example_is_the_zoos_own_norm():
    [text] = re.findall(r"```onnxtxt\n(.*?)```", (ROOT / "docs" / "how-it-works.md").read_text(), re.DOTALL)
    example = [node.op_type for node in onnx.parser.parse_model(text).graph.node]
    llama = onnx.load(ROOT / "data" / "zoo" / "llama_prefill.onnx", load_external_data=False)
    assert len(example) == 7 and " ".join(example) in " ".join(node.op_type for node in llama.graph.node)
