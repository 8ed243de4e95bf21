"""The choice among an adaptation's candidates, on simulated logits with known true AUCs."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from melaflow.model.decision_rule import Calibration, DecisionRule
from melaflow.model.threshold import count_additional_groups
from melaflow.settings import BlendSettings
from melaflow.workflows.adaptation.selection import CandidateSelector

pytestmark = pytest.mark.slow
NETWORK = SimpleNamespace(names=["covd", "final"], names_by_member=[["covd"]])
IDENTITY = Calibration(NETWORK.names, np.ones((2, 1), "f"), np.zeros(2, "f"), {"covd": 1.0})
LABELS = (np.arange(300) < 60).astype(int)
TABLE = pd.DataFrame({"label": LABELS, "fold": np.arange(300) % 5, "source": "clinic"})
TABLE = TABLE.assign(**dict.fromkeys(["image_id", "group", "content_hash"], TABLE.index.map(str)))


def select_candidate(seed, parent_separation, tuned_separation, offset=0.0):
    """The parent's logits are calibrated, but for `offset`."""
    noise = np.random.default_rng(seed).normal(size=(2, 300, 1))
    parent, tuned = noise + LABELS[:, None] * [[[parent_separation]], [[tuned_separation]]]
    parent = parent_separation * (parent - parent_separation / 2) + np.log(60 / 240) + offset
    tuned = np.stack([tuned] * 5)
    return CandidateSelector(
        NETWORK, IDENTITY, TABLE, parent, tuned, BlendSettings()
    ).select_final()


@pytest.mark.parametrize("seed", range(5))
def test_a_better_model_is_chosen_and_a_worse_one_is_not(seed):
    assert select_candidate(seed, 0.8, 2.0).choice == "fine_tune"
    assert select_candidate(seed, 1.5, 1.1).choice in ("keep", "recalibrate")


def test_a_gain_that_is_usual_for_fine_tuning_is_usually_taken():
    """True AUCs of 0.72 and 0.78."""
    assert sum(select_candidate(seed, 0.82, 1.09).choice == "fine_tune" for seed in range(10)) >= 8


def test_a_miscalibrated_model_is_recalibrated_and_a_calibrated_one_is_usually_kept():
    assert select_candidate(0, 1.5, 0, offset=2).choice == "recalibrate"
    assert sum(select_candidate(seed, 1.5, 0).choice == "keep" for seed in range(6)) >= 4


def test_a_threshold_from_single_networks_holds_for_their_mean():
    """Each of 5 networks adds noise of its own to a lesion's score, and the mean has less of it."""
    reached = []
    for seed in range(40):
        logits = np.random.default_rng(seed).normal(2 * LABELS, np.hypot(1, 0.6))[:, None]
        rule = DecisionRule.fit(IDENTITY, logits, TABLE, BlendSettings())
        threshold = np.log(rule.thresholds["final"] / (1 - rule.thresholds["final"]))
        reached.append(norm.sf(threshold, 2, np.hypot(1, 0.6 / np.sqrt(5))) >= 0.9)
    assert np.mean(reached) >= 0.95


@pytest.mark.parametrize(("count", "expected"), [(20, 9), (28, 1), (29, 17), (46, 15)])
def test_the_melanomas_that_tighten_a_promise_follow_the_binomial_table(count, expected):
    """A sensitivity of 0.9 with 95% confidence allows 0, 1 and 2 misses from 29, 46 and 61."""
    assert count_additional_groups(np.arange(count), BlendSettings()) == expected
