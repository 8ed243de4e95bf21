import json
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from melaflow.evaluation import metrics

# Few distinct scores, so that ties are frequent.
cases = st.lists(
    st.tuples(st.booleans(), st.integers(0, 8).map(lambda n: n / 8), st.integers(0, 3)), max_size=40
).map(lambda rows: [np.array(c) for c in zip(*rows, (True, 0.5, 1), (False, 0.25, 1), strict=True)])


def build_rows(labels, scores):
    return pd.DataFrame({"label": labels, "probability": scores}).assign(
        flagged=np.asarray(scores) >= 0.5
    )


def compute_metrics(labels, scores, weights=None):
    weights = np.ones((1, len(labels))) if weights is None else weights[None].astype(float)
    rows = build_rows(labels, scores)
    return {key: metric.compute(rows, weights).item() for key, metric in metrics.METRICS.items()}


@given(cases)
def test_weighted_metrics_equal_scikit_learns_on_repeated_rows(case):
    actual = compute_metrics(*case)
    labels, scores = (np.repeat(column, case[2]) for column in case[:2])
    flagged = scores >= 0.5
    fpr, tpr, _ = sk.roc_curve(labels, scores, drop_intermediate=False)
    expected = {
        "auc": sk.roc_auc_score(labels, scores),
        "average_precision": sk.average_precision_score(labels, scores),
        metrics.ROC_SPECIFICITY: 1 - fpr[tpr >= 0.942].min(),
        "sensitivity": sk.recall_score(labels, flagged),
        "specificity": sk.recall_score(~labels, ~flagged),
        "accuracy": sk.accuracy_score(labels, flagged),
        "precision": sk.precision_score(labels, flagged),
        "f_score": sk.f1_score(labels, flagged),
        "mcc": np.nan if flagged.all() else sk.matthews_corrcoef(labels, flagged),
        "expected_calibration_error": compute_metrics(labels, scores)["expected_calibration_error"],
    }
    assert actual == pytest.approx(expected, abs=1e-12, nan_ok=True)


@given(cases)
def test_curves_equal_scikit_learns(case):
    labels, scores, _ = case
    fpr, tpr, _ = sk.roc_curve(labels, scores, drop_intermediate=False)
    curves = metrics.compute_curves(build_rows(labels, scores))
    np.testing.assert_allclose([curves["fpr"], curves["tpr"]], [fpr, tpr])
    precision, recall, _ = sk.precision_recall_curve(labels, scores)
    np.testing.assert_allclose(
        [curves["tpr"][1:], curves["precision"][1:]], [recall[-2::-1], precision[-2::-1]]
    )


def test_roc_specificity_is_read_where_sensitivity_is_exactly_the_papers():
    labels = np.arange(504) < 500
    scores = np.concatenate([np.arange(500, 0, -1), [100.5, 29.5, 0, 0]])  # 471 of 500 is 0.942.
    assert compute_metrics(labels, scores)[metrics.ROC_SPECIFICITY] == 0.75


@pytest.mark.parametrize("label", [0, 1])
def test_one_class_leaves_ranking_metrics_undefined(label):
    actual = compute_metrics([label] * 3, [0.1, 0.6, 0.9])
    undefined = {name for name, value in actual.items() if np.isnan(value)}
    missing = "specificity" if label else "sensitivity"
    assert undefined == {"auc", "average_precision", metrics.ROC_SPECIFICITY, "mcc", missing}


def test_calibration_error_weighs_scikit_learns_bins_by_their_size():
    generator = np.random.default_rng(0)
    scores = np.append(generator.beta(0.5, 2, 999), 1.0)
    labels = generator.random(1000) < scores**2
    observed, predicted = calibration_curve(labels, scores, n_bins=10, strategy="uniform")
    sizes = np.histogram(scores, 10, (0, 1))[0]
    expected = np.average(np.abs(observed - predicted), weights=sizes[sizes > 0])
    assert compute_metrics(labels, scores)["expected_calibration_error"] == pytest.approx(expected)


# In a process of its own, because importing it patches the standard library's zipfile.
OFFICIAL_SCORING_SCRIPT = """
import json, pathlib, pandas as pd
import isic_challenge_scoring as isic
rows = pd.read_csv("rows.csv")
to_classes = lambda column: pd.DataFrame({"MEL": column, "NV": 1 - column})
weights = pd.DataFrame({"score_weight": 1.0, "validation_weight": 1.0}, rows.index)
classes = isic.ClassificationScore(
    to_classes(rows.label), to_classes(rows.score), weights, isic.ClassificationMetric.AUC
)
masks = isic.SegmentationScore.from_dir(pathlib.Path("truth"), pathlib.Path("predicted"))
print(json.dumps([classes.per_category.loc["MEL"].to_dict(), masks.macro_average.to_dict()]))
"""


@pytest.mark.skipif(not find_spec("isic_challenge_scoring"), reason="needs the isic extra")
def test_metrics_equal_the_official_isic_scoring(tmp_path):
    generator = np.random.default_rng(0)
    labels = (generator.random(90) < 0.3).astype(float)
    scores = (0.3 * labels + generator.integers(0, 35, 90) / 50 + 0.001).round(3)
    pd.DataFrame({"label": labels, "score": scores}).to_csv(tmp_path / "rows.csv")
    # Jaccard: 1 for two empty masks, 0, exactly 0.65, just under that, and 0.9.
    truth, predicted = (
        (np.arange(100) < np.array(areas)[:, None]).reshape(-1, 10, 10)
        for areas in ([0, 30, 100, 100, 45], [0, 0, 65, 64, 50])
    )
    for directory, masks in {"truth": truth, "predicted": predicted}.items():
        (tmp_path / directory).mkdir()
        for index, mask in enumerate(masks):
            image = Image.fromarray(mask.astype(np.uint8) * 255)
            image.save(tmp_path / directory / f"ISIC_{index:07d}_segmentation.png")

    output = subprocess.check_output([sys.executable, "-c", OFFICIAL_SCORING_SCRIPT], cwd=tmp_path)
    classes, masks = json.loads(output)

    actual = compute_metrics(labels, scores)
    official_keys = {"average_precision": "ap", "precision": "ppv", "f_score": "dice"}
    for name in ["auc", "sensitivity", "specificity", "accuracy", *official_keys]:
        assert actual[name] == pytest.approx(classes[official_keys.get(name, name)]), name
    for name, values in metrics.compute_mask_metrics(truth, predicted).items():
        assert values.mean() == pytest.approx(masks[name.replace("thresholded", "threshold")]), name
