import numpy as np
import pandas as pd
import pytest
import torch

from melaflow.evaluation.drift import compare_with_reference
from melaflow.model.drift_reference import DriftReference

FEATURE_COUNT = 40


@pytest.fixture
def draw_features():
    """Draws heavy-tailed features whose first 8 means are `shift`."""
    generator = np.random.default_rng(0)

    def draw_features(row_count, shift=0.0):
        rows = generator.standard_t(5, (row_count, FEATURE_COUNT))
        return torch.tensor(rows + shift * (np.arange(FEATURE_COUNT) < 8)).float()

    return draw_features


def fit_reference(**features_by_source):
    sources = [name for name, rows in features_by_source.items() for _ in rows]
    table = pd.DataFrame({"source": sources, "group": range(len(sources))})
    reference = DriftReference()
    reference.fit(torch.cat([*features_by_source.values()]), table)
    return reference


def get_status(reference, features, groups=None):
    groups = np.arange(len(features)) if groups is None else groups
    return compare_with_reference(reference, reference(features).numpy(), groups).status


@pytest.mark.parametrize("reference_size", [25, 100, 2000])
@pytest.mark.parametrize("batch_size", [10, 50, 2000])
def test_false_alarms_are_rare_at_any_size(draw_features, reference_size, batch_size):
    statuses = [
        get_status(fit_reference(home=draw_features(reference_size)), draw_features(batch_size))
        for _ in range(20)
    ]
    assert statuses.count("drift") <= 1


def test_a_large_batch_is_flagged_for_a_large_shift_but_not_for_a_negligible_one(draw_features):
    reference = fit_reference(home=draw_features(2000))
    assert get_status(reference, draw_features(2000, 0.3)) == "no_drift"
    assert get_status(reference, draw_features(2000, 1.5)) == "drift"
    assert get_status(reference, draw_features(50, 1.5)) == "drift"


def test_any_mixture_of_the_validation_sources_is_no_drift(draw_features):
    large, small = draw_features(1900), draw_features(100, 3)
    reference = fit_reference(large=large, small=small)
    batch = draw_features(200, 3)
    assert get_status(reference, batch) == "no_drift"
    assert get_status(reference, torch.cat([batch, draw_features(200)])) == "no_drift"
    assert get_status(fit_reference(pooled=torch.cat([large, small])), batch) == "drift"


def test_a_group_counts_once_however_many_images_it_has(draw_features):
    reference = fit_reference(home=draw_features(500))
    groups = np.r_[np.arange(30), np.zeros(60, int)]
    batch = draw_features(30)[groups]
    assert get_status(reference, batch) == "drift"
    assert get_status(reference, batch, groups) == "no_drift"
    assert get_status(reference, batch, groups % 9) == "too_few"


def test_no_mean_of_a_few_groups_is_stored(draw_features):
    reference = fit_reference(a=draw_features(30), b=draw_features(6), c=draw_features(5))
    assert sorted(reference.group_counts.tolist()) == [11, 30]
    assert fit_reference(a=draw_features(30), b=draw_features(9)).group_counts.tolist() == [30]
    assert fit_reference(a=draw_features(19)).is_empty


def test_the_tensors_restore_the_reference_and_stay_out_of_the_state_dict(draw_features):
    original, restored = fit_reference(home=draw_features(40)), DriftReference()
    restored.set_tensors(original.get_tensors())
    features = draw_features(3)
    assert torch.equal(restored(features), original(features))
    assert not original.state_dict()
