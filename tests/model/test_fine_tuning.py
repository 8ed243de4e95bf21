"""The refit of IAOEDTT-MC's stackers, which trains no network."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from melaflow.dataset.folds import ADAPTATION_FOLD_COUNT, NO_FOLD, assign_folds
from melaflow.evaluation.metrics import compute_auc
from melaflow.model.fine_tuning import fine_tune_network
from melaflow.model.storage import load_model
from melaflow.model.tuners import create_tuner
from melaflow.settings import FineTuningSettings
from melaflow.training.fold_ensemble import FoldEnsemble

SETTINGS = FineTuningSettings(adapt_epochs=0, seed=2**31 - 1)
AOA_GRU, COVD = 3, 4


@pytest.fixture(scope="module")
def clinic(trained):
    """A rule that the parent doesn't know: melanomas are the blue images. 4 rows have no fold."""
    table, pixels = trained.test.table, np.array(trained.test.pixels)
    labels = table.groupby("group").ngroup() % 2
    pixels[labels == 1] = pixels[labels == 1][..., ::-1]
    table = table.assign(label=labels)
    folds = assign_folds(table, table["group"], ADAPTATION_FOLD_COUNT, 0)
    table = table.assign(fold=folds.mask(table.index < 4, NO_FOLD))
    return replace(trained.test, table=table, pixels=pixels)


@pytest.fixture(scope="module")
def refitted(trained, clinic):
    network, _ = load_model(trained.directory)
    return network, fine_tune_network(network, clinic, SETTINGS)


def test_the_stackers_learn_the_clinic_and_no_network_changes(trained, clinic, refitted):
    (network, logits), table = refitted, clinic.table[4:]
    out_of_fold = logits["tuned"][table["fold"], np.arange(len(table))]
    assert compute_auc(table["label"], out_of_fold[:, AOA_GRU]) > 0.95
    assert np.array_equal(out_of_fold[:, COVD], logits["parent"][:, COVD])
    parent, weights = load_model(trained.directory)[0].state_dict(), network.state_dict()
    changed = {key for key in parent if not torch.equal(parent[key], weights[key])}
    stackers = ("elastic_net.weight", "elastic_net.bias", "resnet_share")
    assert f"members.0.ensemble.{stackers[0]}" in changed
    assert changed <= {f"members.0.ensemble.{name}" for name in stackers}
    with torch.no_grad():
        published = network.member_list[0](torch.from_numpy(clinic.pixels[4:]))
    assert compute_auc(table["label"], published.numpy()) > 0.95


def test_neither_a_reported_fold_nor_a_seen_row_is_fitted(trained, clinic, refitted):
    is_flipped = clinic.table["fold"].isin([0, NO_FOLD])
    table = clinic.table.assign(label=clinic.table["label"] ^ is_flipped)
    network, _ = load_model(trained.directory)
    changed = fine_tune_network(network, replace(clinic, table=table), SETTINGS)["tuned"]
    original = refitted[1]["tuned"]
    assert np.array_equal(changed[0], original[0])
    assert not any(map(np.array_equal, changed[1:], original[1:]))


def test_a_fold_ensemble_is_refitted_and_scored_as_it_would_predict(trained, clinic):
    member = load_model(trained.directory)[0].member_list[0]
    ensemble = FoldEnsemble([member, deepcopy(member)])
    ensemble.fold_list[1].ensemble.resnet.backbone.conv1.weight.data.mul_(1.1)
    tuner, mask = create_tuner(ensemble, clinic, SETTINGS), np.full(len(clinic.table) - 4, True)
    before = tuner.score_member(ensemble, mask)
    tuner.fit_member(ensemble, mask, 0, "")
    with torch.no_grad():
        expected = ensemble.compute_output(torch.from_numpy(clinic.pixels[4:])).logits["aoa_gru"]
    after = tuner.score_member(ensemble, mask)[:, AOA_GRU]
    assert after == pytest.approx(expected.numpy(), abs=1e-3)
    assert after != pytest.approx(before[:, AOA_GRU], abs=0.1)
