"""The table of predictions.parquet."""

from collections.abc import Mapping

import numpy as np
import pandas as pd


def build_predictions(
    cases: pd.DataFrame, probabilities: Mapping[str, np.ndarray], thresholds: Mapping[str, float]
) -> pd.DataFrame:
    """For each model, a block of rows with the index and the order of `cases`."""
    return pd.concat(
        cases[["image_id"]].assign(
            model=name, label=cases["label"], probability=values, flagged=values >= thresholds[name]
        )
        for name, values in probabilities.items()
    )


def merge_predictions(parts: list[pd.DataFrame]) -> pd.DataFrame:
    """The predictions for disjoint subsets of some cases, as one block for each model."""
    blocks = pd.concat(parts).groupby("model", sort=False)
    return pd.concat(block.sort_index() for _, block in blocks)


def join_final(cases: pd.DataFrame, predictions: pd.DataFrame) -> pd.DataFrame:
    """The `cases` that have predictions, with the final model's probability and flag."""
    final = predictions[predictions["model"] == "final"].set_index("image_id")
    return cases.join(final[["probability", "flagged"]], on="image_id", how="inner")
