import csv
import html
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import matplotlib
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from discovery.review.attachments import page_and_files
from discovery.review.page.build import build_page
from discovery.review.page.figures import svg_of
from discovery.review.page.markdown import span, visible
from discovery.review.page.model import Case, Plot, Point, read_page
from discovery.review.page.overlaps import Rivals
from discovery.review.page.pattern_figure import pattern_svg
from discovery.review.page.sentence import sentence
from discovery.review.page.speedup_plot import plot_figure, plot_svg
from discovery.review.page.terminal import page_lines
from discovery.review.page.text_drawings import pattern_lines, plot_lines
from discovery.review.queue import read_queue
from discovery.review.ranking import saved_ms
from discovery.review.run_description import candidate_note
from discovery.review.sites import Sites
from featurize.features import FEATURES
from fusemine.workspace import shipped
from hostutil.errors import FusemineError
from rule_export.language.ast import COMPARISONS, Condition
from rule_export.language.parser import parse_rules
from rule_export.lint.check import load_rules
from tests.discovery.review.made_up import HOSTILE, RULES, discovery, filled_store, mined

CHAIN, SILU, _ = RULES
SVG = "{http://www.w3.org/2000/svg}"


def rule_of(pattern, guard="", rewrite="fuse"):
    return parse_rules(
        f"rule r for cpu {{ pattern {pattern} {guard and 'guard'} {guard} rewrite {rewrite} }}"
    )[0]


def built(rules, approved=(), **changes):
    candidates = [replace(candidate, **changes) for candidate in discovery(rules).candidates]
    rivals, sites = Rivals(candidates, approved), Sites(mined(), approved, rules)
    return [build_page(candidate, "a CPU", rivals, sites) for candidate in candidates]


def pages(rules, approved=()):
    return [each.page for each in built(rules, approved)]


def note_of(rule, **changes):
    [each] = built([rule], **changes)
    page, files = page_and_files(rule, each)
    return candidate_note(
        replace(discovery([rule]).candidates[0], **changes), page, each.metrics, files, "", ""
    )


def test_the_figures_the_plot_and_the_worst_case_come_from_the_same_labels():
    [each] = built([CHAIN])
    page, metrics = each.page, each.metrics
    assert list(page.models.items()) == [(HOSTILE, 6), ("=bert", 3)]
    assert (page.verdicts, page.resources) == ({"win": 2, "loss": 1}, {"registers": 24})
    assert (page.worst.speedup, page.worst.case.inputs, page.worst.most_lost_us) == (0.8, ("f32[1024]",), 2)
    points = sorted(page.plot.points, key=lambda point: point.value)
    assert [(p.speedup, p.matched) for p in points] == [(0.5, 0), (1, 0), (0.8, 1), (1.5, 1), (2, 1)]
    assert (metrics["support"], metrics["worst_case"], metrics["worst_speedup"]) == (3, 0.8, 0.8)
    assert metrics["speedup"] == pytest.approx((0.8 * 1.5 * 2) ** (1 / 3))
    assert (metrics["unseen_support"], metrics["unseen_speedup"]) == (2, 1.5)


def test_the_saving_is_measured_where_a_place_has_a_label_and_scaled_where_it_has_none():
    [page] = pages([replace(CHAIN, guard=(Condition("elements", ">=", 65536),))])
    assert (page.saving.places, page.saving.timed_places) == (3, 2)
    assert page.saving.shared_us == {"": pytest.approx(10 + 10 + 20, rel=1e-3)}
    assert page.example == Case(
        (("Sigmoid",), ("Mul",)), ("f32[65536]",), "gates", ("a_gate", "a_mul"), (20, 10)
    )


def test_what_the_library_saves_already_does_not_count():
    short = replace(CHAIN, guard=(Condition("elements", "<=", 65536),))
    [page] = pages([CHAIN], approved=[short])
    assert saved_ms(page.saving.shared_us, ()) - saved_ms(page.saving.shared_us, {short.id}) == pytest.approx(
        0.02, abs=1e-3
    )


def test_a_veto_gains_where_fusing_loses():
    [page] = pages([rule_of("pointwise -> pointwise", "elements <= 1024", "keep")])
    assert page.verdicts == {"win": 2, "tie": 1} and not page.saving
    assert [share for _, share in page.plot.answers[:2]] == [1, 1]


def test_each_feature_of_a_guard_has_a_plot_and_the_one_that_turns_most_labels_away_is_first():
    guard = "dtype == f32 and blocked == 0 and elements >= 32 and bytes_moved < 1 KiB"
    [page] = pages([rule := rule_of("pointwise -> pointwise", guard)])
    assert [(plot.feature, len(plot.points)) for plot in page.plots] == [
        *(("bytes_moved", 4), ("elements", 2), ("dtype", 1), ("blocked", 1))
    ]
    assert page.plots[2].categories == ("f32",)
    for plot in page.plots:
        assert plot.feature in plot_svg(rule, plot) and plot.feature in plot_lines(rule, plot)[0]


def test_the_classifier_turns_at_the_threshold():
    [page] = pages([CHAIN])
    assert {(value >= 4096, share) for value, share in page.plot.answers} == {(False, 0), (True, 1)}
    [line] = plot_figure(CHAIN, page.plot).findobj(lambda artist: artist.get_gid() == "answers")
    assert list(line.get_ydata()) == [share for _, share in page.plot.answers]


def test_another_compiler_s_default_is_shown_first_and_as_text():
    note = note_of(CHAIN, against_default=HOSTILE)
    [line] = (line for line in note.partition("![")[0].splitlines() if "**Default:**" in line)
    assert html.unescape(line.partition(":** ")[2]) == visible(HOSTILE)
    assert not set(line.partition(":** ")[2]) & set("<>[]*`_$")


def test_a_note_shows_the_very_rule_that_ships_and_fits_its_tag():
    for rule in load_rules(shipped.RULES / "cpu.rules")[::3]:
        note = note_of(rule)
        assert len(note) < 6500
        assert [shown.id for shown in parse_rules(note[note.rindex("\n    rule ") :])] == [rule.id]


def test_added_coverage_leaves_out_better_candidates_and_approved_rules():
    wide = replace(CHAIN, name="wide", guard=())
    first, second = pages([CHAIN, wide])
    assert (first.coverage_added, second.coverage_added) == (9 / 20, 4 / 20)
    assert [(o.name, o.share) for o in (*first.overlaps, *second.overlaps)] == [
        ("wide", 1),
        ("chain", 9 / 13),
    ]
    [page] = pages([CHAIN], approved=[wide, replace(CHAIN, target="cuda")])
    assert (page.coverage_added, [o.approved for o in page.overlaps]) == (0, [True])


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        (
            CHAIN,
            "Fuse a pointwise kernel and another that reads its result, "
            "when that saves at least 4 KiB of memory traffic.",
        ),
        (SILU, "Fuse Sigmoid and Mul."),
        (
            rule_of("conv(x)", "depthwise != 1 and vendor_parts >= 1 and recompute_cost <= 0.02"),
            "Run a convolution as our own kernel, in place of the runtime's, when the convolution is not "
            "depthwise, that replaces a library kernel and repeated work adds at most 2%.",
        ),
        (
            rule_of("reduce || layout", "vendor_parts > 1", "keep"),
            "Never fuse a reduction and a layout kernel that is independent of it, "
            "when vendor_parts is over 1.",
        ),
    ],
)
def test_a_rule_reads_as_a_sentence(rule, said):
    assert sentence(rule) == said


def test_every_starter_rule_has_a_sentence_and_drawings():
    example = Case((("Add",), ("Mul", "Mul"), ("Exp",)), ("f32[2]",), HOSTILE)
    for rule in (rule for file in shipped.RULES.glob("*.rules") for rule in load_rules(file)):
        assert not ElementTree.fromstring(pattern_svg(rule, example)).findall(".//img")
        assert sentence(rule) in " ".join(page_lines(rule, {}, None, ()))


@pytest.mark.filterwarnings("error")
def test_the_pictures_fit_the_page_keep_names_as_text_and_are_the_same_each_time():
    [page] = pages([CHAIN])
    example = Case((("Add",), ("Mul",)), ("f32[2]",), r"$\oops$ 模型 <b>")

    def drawn():
        return pattern_svg(CHAIN, example), plot_svg(CHAIN, page.plot)

    texts = drawn()
    with matplotlib.rc_context({"figure.facecolor": "black", "savefig.bbox": "tight"}):
        assert drawn() == texts
    pattern, plot = map(ElementTree.fromstring, texts)
    sizes = [(picture.get("width"), picture.get("height")) for picture in (pattern, plot)]
    assert sizes == [("172.5pt", "150pt"), ("229.5pt", "150pt")]  # 230 and 306 by 200 pixels.
    assert f"as in {example.model}: f32[2]" in [text.text for text in pattern.iter(f"{SVG}text")]


def test_a_shared_value_is_drawn_once():
    rule = rule_of("t = Exp(x); Div(t, Add(t, 1))")
    assert pattern_lines(rule, None) == [
        "[Div]",
        " +-< [Exp] #1",
        " |    +-< x0",
        " +-< [Add]",
        "      +-< [Exp] #1",
        "      +-< 1",
    ]


def test_the_threshold_parts_the_matched_labels_from_the_others():
    [page] = pages([CHAIN])
    axes, _ = plot_figure(CHAIN, page.plot).axes
    [thresholds] = axes.findobj(lambda artist: artist.get_gid() == "thresholds")
    [[(threshold, _), _]] = thresholds.get_segments()
    circles = [line for line in axes.lines if line.get_marker() == "o"]
    dots = [(x > threshold, line.get_fillstyle() != "none") for line in circles for x in line.get_xdata()]
    assert sorted(dots) == [(False, False), (True, True), (True, True)]
    sides = [line[8:].split("|") for line in plot_lines(CHAIN, page.plot)[1:-3]]
    left, right = (
        sorted("".join(side).replace(" ", "").replace("-", "")) for side in zip(*sides, strict=True)
    )
    assert (left, right) == ([".", "."], ["+", "+", "x"])


def test_a_rare_huge_win_does_not_flatten_the_plot():
    points = (*(Point(n, 1.5, "win", True) for n in range(4096, 4130)), Point(5000, 900, "win", True))
    lines = plot_lines(CHAIN, Plot("bytes_saved", points))
    assert "^" in lines[1]
    assert "up to 900x" in lines[-1]
    assert [line.split()[0] for line in lines[1:-2] if line[:6].strip()] == ["4x", "2x", "1x"]


_VALUES = st.just(0.0) | st.floats(1e-6, 1e13)


@pytest.mark.slow
@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.sampled_from([name for name, feature in FEATURES.items() if feature.has_thresholds]),
    st.sampled_from(list(COMPARISONS)),
    _VALUES,
    st.lists(st.builds(Point, _VALUES, st.floats(1e-3, 1e4), st.just("win"), st.booleans()), max_size=4),
)
def test_any_labels_are_plotted_inside_the_picture(feature, comparison, threshold, points):
    rule, plot = (
        replace(CHAIN, guard=(Condition(feature, comparison, threshold),)),
        Plot(feature, tuple(points)),
    )
    [axes] = plot_figure(rule, plot).axes
    assert ElementTree.fromstring(svg_of(axes.figure)).tag == f"{SVG}svg"
    places = [place for line in axes.lines for place in line.get_xydata()]
    assert (axes.get_xlim(), axes.get_ylim(), len(places)) == ((0, 1), (0, 1), len(points))
    assert all(0 < x < 1 and 0 < y < 1 for x, y in places)
    assert max(map(len, plot_lines(rule, plot)[1:])) < 100
    assert sentence(rule).endswith(".")


@pytest.mark.parametrize("name", [HOSTILE, "```", "", "a\n\n# b", "\udcff\u202e"])
def test_a_name_is_one_code_span(name):
    assert span(name).isprintable()
    assert [bool(piece) for piece in span(name).split("`")] == [False, True, False]


def test_a_run_holds_its_page_a_kernel_that_compiles_and_its_labels(tmp_path):
    store = filled_store(tmp_path / "store")
    [run] = read_queue(store)[0].runs
    page = read_page(store, run)
    assert page == replace(pages(RULES)[0], device=str(discovery().device), kernel=page.kernel)
    assert page.kernel.startswith("// x0: f32[65536]") and "#define" not in page.kernel
    [folder] = store.folder.glob(f"artifacts/{run}/artifacts")
    subprocess.run(["cc", "-fsyntax-only", "-w", "-x", "c", folder / "kernel.c.txt"], check=True)
    rows = list(csv.DictReader((folder / "labels.csv").read_text().splitlines()))
    assert [(row["matched"], row["speedup"]) for row in rows][::3] == [("1", "0.8"), ("0", "0.5")]
    assert rows[2]["model"] == "'=bert"
    for text, cause in {'{"format": 1, "models": 3}': "damaged", '{"format": 2}': "upgrade"}.items():
        (folder / "page.json").write_text(text)
        with pytest.raises(FusemineError, match=cause):
            read_page(store, run)
    (folder / "page.json").unlink()
    assert read_page(store, run) is None


def test_a_rule_that_no_plan_uses_is_still_set_beside_the_compilers():
    [page] = pages([rule_of("pointwise -> pointwise", "elements <= 1024")])
    assert page.saving.places == 0 and page.compilers["TVM-style"] == 1


def test_a_rule_without_a_label_or_evidence_is_given_no_gain():
    rule = rule_of("pointwise -> pointwise", "elements > 65536")
    [page] = pages([rule])
    assert page.saving.places == 1 and not page.saving.is_known
    assert "**Gain:** Not known" in note_of(rule)
