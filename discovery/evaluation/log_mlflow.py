"""Logs a comparison to an MLflow run: metrics, a table and plots."""

from __future__ import annotations

import time
from dataclasses import asdict
from typing import TYPE_CHECKING

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from discovery.evaluation.report import Comparison, Report
from discovery.evaluation.report_text import PLAIN, policy_table, reach_sentences, sections_of

if TYPE_CHECKING:
    from mlflow import MlflowClient

TABLE_FILE = "comparison.json"

_OURS = ("classifier", "rules")


def log_comparison(client: MlflowClient, run: str, report: Report) -> list[str]:
    """Gives the files of its plots. What was not measured is left out."""
    from mlflow.entities import Metric

    rows, metrics, figures = [], {}, {}
    for title, (comparison, _) in sections_of(report).items():
        if comparison is None:
            continue
        suffix = "" if title == PLAIN else "_with_matmuls"
        figures[f"regret{suffix}.png"] = _plots(comparison, title)
        for name, score in comparison.overall.policies.items():
            shares = {"regret": score.regret, "harmful": score.harmful, "win_coverage": score.win_coverage}
            row: dict[str, object] = {"regions": title, "policy": name}
            for figure, interval in shares.items():
                ends = asdict(interval) if interval else dict.fromkeys(("value", "low", "high"))
                row |= {figure if end == "value" else f"{figure}_{end}": value for end, value in ends.items()}
                if interval and (figure == "regret" or name == "rules"):
                    metrics[f"{figure}_{name}{suffix}"] = interval.value
            rows.append(
                row | {"rules_are": comparison.verdict(name) if name in comparison.rules_less else ""}
            )
    if rows:
        client.log_table(run, {column: [row[column] for row in rows] for column in rows[0]}, TABLE_FILE)
        now_ms = int(time.time() * 1000)
        client.log_batch(run, [Metric(name, value, now_ms, 0) for name, value in metrics.items()])
    for file, drawn in figures.items():
        client.log_figure(run, drawn, file)
    return list(figures)


def comparison_note(report: Report) -> str:
    """Markdown for the run's page. It holds no text from a model."""
    paragraphs = []
    for title, (comparison, reach) in sections_of(report).items():
        if comparison:
            headings, rows = policy_table(comparison)
            lines = [[heading.removeprefix(">") for heading in headings], ["---"] * len(headings), *rows]
            said = reach_sentences(reach)[: -1 if reach.failures else None]
            paragraphs += [
                f"**Policies, {title}.** {' '.join(said)}",
                "\n".join(f"| {' | '.join(cells)} |" for cells in lines),
            ]
    return "\n\n".join(paragraphs)


@rc_context({"font.size": 7})
def _plots(comparison: Comparison, title: str) -> Figure:
    """As wide as a run's description on a laptop."""
    figure = Figure(figsize=(6.1, max(2.2, 0.7 + 0.12 * len(comparison.by_model))), layout="constrained")
    figure.suptitle(f"Regret, {title}")
    overall, by_model = figure.subplots(1, 2)
    _overall(overall, comparison)
    _by_model(by_model, comparison)
    return figure


def _overall(axes: Axes, comparison: Comparison) -> None:
    regrets = {name: score.regret for name, score in comparison.overall.policies.items()}
    colours = ["tab:blue" if name in _OURS else "silver" for name in regrets]
    axes.barh(list(regrets), [100 * regret.value for regret in regrets.values()], color=colours)
    lows, highs = zip(*((100 * regret.low, 100 * regret.high) for regret in regrets.values()), strict=True)
    axes.hlines(range(len(regrets)), lows, highs, color="black")
    axes.set(xlabel="% over the best plans' time, with 95% intervals")
    axes.invert_yaxis()


def _by_model(axes: Axes, comparison: Comparison) -> None:
    places = range(len(comparison.by_model))
    for name in (name for name in comparison.overall.policies if name != "never"):
        regrets = [100 * scores.policies[name].regret.value for scores in comparison.by_model.values()]
        style = {"marker": "o", "color": "black", "fillstyle": "none"} if name == "rules" else {"marker": "|"}
        axes.plot(regrets, places, linestyle="", markersize=6, label=name, **style)  # type: ignore[arg-type]
    axes.set_yticks(places, list(comparison.by_model), parse_math=False)
    axes.set(xlabel="% over the best plans' time")
    axes.invert_yaxis()
    axes.legend(fontsize="small")
