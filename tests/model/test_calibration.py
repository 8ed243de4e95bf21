import numpy as np
import pytest
from scipy.special import expit

from melaflow.model.calibration import compute_blend_shares, fit_blend, fit_logistic


def test_calibration_recovers_the_true_odds_and_ignores_a_useless_member():
    random = np.random.default_rng(0)
    logits = random.normal(0, 3, (20_000, 2))
    labels = (random.random(20_000) < expit(0.5 * logits[:, 0] - 2)).astype(int)
    slopes, intercept = fit_logistic(logits, labels)
    assert [*slopes, intercept] == pytest.approx([0.5, 0, -2], abs=0.06)


def generate_logits(row_count=2000):
    """Logits of which only the first column is predictive, and the labels."""
    random = np.random.default_rng(0)
    logits = random.normal(0, 3, (row_count, 2))
    return logits, (random.random(row_count) < expit(logits[:, 0] - 2)).astype(int)


@pytest.mark.parametrize(("scale", "shift"), [(0.01, 0), (0.01, 3), (50, -20)])
def test_a_good_member_decides_the_blend_whatever_its_scale_and_shift(scale, shift):
    logits, labels = generate_logits()
    transformed = logits * [scale, 1] + [shift, 0]
    slopes, intercept = fit_logistic(transformed, labels)
    expected = expit(logits[:, 0] - 2)
    assert np.abs(expit(transformed @ slopes + intercept) - expected).mean() < 0.02
    assert compute_blend_shares(transformed, slopes) == pytest.approx([1, 0], abs=0.05)


@pytest.mark.parametrize("noise", [0, 1e-6])
def test_a_member_that_gives_every_image_one_score_can_t_move_the_blend(noise):
    logits, labels = generate_logits()
    transformed = (logits * [1, noise] + [0, 0.7]).astype(np.float32)
    assert fit_logistic(transformed, labels)[0] == pytest.approx([1, 0], abs=0.1)


def test_a_useless_member_gets_no_weight_and_a_complementary_one_keeps_its_own():
    logits, labels = generate_logits()
    alone = fit_logistic(logits[:, :1], labels)
    slopes, intercept = fit_blend(logits, labels)
    assert [*slopes, intercept] == [alone[0][0], 0, alone[1]]
    halves = np.column_stack([logits[:, 0] + logits[:, 1], logits[:, 0] - logits[:, 1]])
    assert fit_blend(halves, labels)[0] == pytest.approx([0.5, 0.5], abs=0.06)


def test_one_extreme_logit_doesn_t_cost_a_member_its_weight():
    logits, labels = generate_logits(200)
    logits[np.argmin(labels), 0] = -100
    good, useless = fit_logistic(logits, labels)[0]
    assert good > 0.5 > 5 * useless


def test_perfectly_separated_validation_gives_no_certainty():
    slopes, intercept = fit_logistic(np.array([[-2.0]] * 9 + [[2.0]] * 9), np.repeat([0, 1], 9))
    assert 0.8 < expit(2 * slopes[0] + intercept) < 0.95
