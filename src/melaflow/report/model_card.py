"""The model card of an export. It holds aggregates only: no image, id or content hash."""

import pandas as pd

from melaflow.evaluation.records import Metrics
from melaflow.model.description import ModelDescription
from melaflow.report import dashboard, page
from melaflow.report.escaping import escape_line
from melaflow.sources.layouts import HAM10000_IDS


def render_model_card(
    model: ModelDescription, run: str, metrics: Metrics, splits: list[pd.DataFrame]
) -> str:
    """`splits` has the run's own and, for an adapted run, that of its first training."""
    rows = pd.concat(splits, ignore_index=True)
    fitted = rows[rows["split"] != "test"].drop_duplicates("content_hash")
    isic_ids = fitted["image_id"].str.lower().str.extract(r"(isic_\d{7})")[0].dropna()
    in_ham10000 = isic_ids.between(*HAM10000_IDS)
    return page.render_template(
        "card.md",
        run=escape_line(run).replace("`", "'"),
        model=model,
        summary=dashboard.render_markdown(metrics),
        adaptation=metrics.adaptation,
        labels=fitted["label"],
        ham10000_count=in_ham10000.sum(),
        isic_count=(~in_ham10000).sum(),
    )
