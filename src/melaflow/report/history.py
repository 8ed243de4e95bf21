"""Charts of the training history that the blend step collects from the methods."""

from typing import Any

import numpy as np

from melaflow.report.charts import GRAY, INK, RED, Chart, Series
from melaflow.report.tables import MetricCell, Row, Table

_SEARCH_TITLES = {"aoa": "AOA", "random": "Random search"}
_LOSS_TITLE = "Class-balanced log loss"


def build_training_charts(history: dict[str, Any], colors: dict[str, str]) -> list[Chart]:
    charts = []
    if history.get("curves"):
        series = [
            _build_step_series(name, curve["loss"], colors[name])
            for name, curve in history["curves"].items()
        ]
        note = "Each network has its own loss, so compare shapes and not heights."
        charts.append(Chart("Training curves", "Epoch", "Training loss", series, note))
    if "grid" in history:
        charts.append(_build_grid_chart(history["grid"], colors.get("ensemble", INK)))
    if "search" in history:
        search_colors = colors.get("aoa_gru", INK), GRAY
        series = [
            _build_step_series(title, history["search"][key]["best_so_far"], color)
            for (key, title), color in zip(_SEARCH_TITLES.items(), search_colors, strict=True)
        ]
        title = "AOA beside random search"
        note = "The best cross-validated loss so far in tuning the GRU, at the same budget."
        charts.append(Chart(title, "Candidates tried", _LOSS_TITLE, series, note))
    return charts


def build_search_table(search: dict[str, Any]) -> Table:
    names = list(search["aoa"]["parameters"])
    rows: list[Row] = [
        [
            title,
            *(MetricCell(search[key][metric]) for metric in ("audit_log_loss", "audit_auc")),
            *(f"{search[key]['parameters'][name]:.3g}" for name in names),
        ]
        for key, title in _SEARCH_TITLES.items()
    ]
    titles = [name.replace("_", " ").capitalize() for name in names]
    return Table(["Search", _LOSS_TITLE, "AUC", *titles], rows)


def build_feature_charts(history: dict[str, Any]) -> list[Chart]:
    """The CovD paper's Figure 5."""
    charts = []
    for name, maps in history.get("feature_maps", {}).items():
        is_melanoma = np.array(maps["labels"], bool)
        for stage in ("before", "after"):
            x, y = np.array(maps[stage]).T
            others = Series("other", x[~is_melanoma], y[~is_melanoma], GRAY, "dots")
            melanomas = Series("melanoma", x[is_melanoma], y[is_melanoma], RED, "dots")
            charts.append(Chart(f"{name}, {stage} training", "", "", [others, melanomas]))
    return charts


def _build_step_series(name: str, values: list[float], color: str) -> Series:
    steps = np.arange(1, len(values) + 1)
    return Series(name, steps, values, color, "line" if len(values) > 1 else "markers")


def _build_grid_chart(grid: dict[str, Any], color: str) -> Chart:
    weights, losses, best = grid["weights"], grid["log_loss"], grid["best"]
    optimum = Series("", [best], [np.interp(best, weights, losses)], color, "markers")
    series = [Series("", weights, losses, color), optimum]
    note = (
        f"Of {len(weights):,} mixes of ResNet50 and the elastic net, the best on train's holdout "
        f"gives ResNet50 {best:.0%}."
    )
    return Chart("The weight grid", "ResNet50's share of the ensemble", _LOSS_TITLE, series, note)
