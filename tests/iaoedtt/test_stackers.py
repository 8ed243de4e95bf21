"""What is fitted on train's holdout: the elastic net, the grid and the GRU."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import SGDClassifier
from sklearn.metrics import roc_auc_score

from melaflow.iaoedtt import elastic_net, folds, gru
from melaflow.iaoedtt.ensemble import compute_weighted_logit, search_grid
from melaflow.iaoedtt.tuning import GruTuner


@pytest.fixture
def labels():
    torch.manual_seed(0)
    return (torch.rand(240) < 0.3).float()


def test_folds_are_grouped_and_stratified():
    table = pd.DataFrame({"group": [f"g{i // 2}" for i in range(80)], "label": [1] * 8 + [0] * 72})
    table["fold"] = folds.assign_folds(table, seed=1).numpy()
    assert (table.groupby("group")["fold"].nunique() == 1).all()
    assert table.groupby("fold")["label"].sum().tolist() == [2] * folds.FOLD_COUNT


def test_the_elastic_net_agrees_with_scikit_learn(labels):
    features = torch.randn(240, 12) + labels[:, None] * torch.linspace(0, 1, 12)
    l1, l2 = 0.3 * elastic_net.L1_RATIO, 0.6 * (1 - elastic_net.L1_RATIO)
    reference = SGDClassifier(
        "log_loss", penalty="elasticnet", alpha=l1 + l2, l1_ratio=l1 / (l1 + l2), random_state=0
    )
    reference.set_params(max_iter=3000, tol=None).fit(features.double(), labels)
    weights = torch.full((1, 240), 1 / 240)
    beta, intercept = elastic_net.solve_elastic_net(features, labels, weights, torch.tensor([0.3]))
    np.testing.assert_allclose(beta, reference.coef_, atol=3e-3)
    np.testing.assert_allclose(intercept, reference.intercept_, atol=2e-2)


def test_out_of_fold_logits_are_at_chance_when_the_fit_overfits_noise(labels):
    noise, layer = torch.randn(240, 600) * 3 + 5, torch.nn.Linear(600, 1)
    out_of_fold = elastic_net.fit_elastic_net(
        layer, noise, labels, torch.arange(240) % folds.FOLD_COUNT
    )
    assert roc_auc_score(labels, layer(noise).detach()) > 0.9
    assert roc_auc_score(labels, out_of_fold) < 0.62


def test_the_grid_matches_a_loop_over_its_weights(labels):
    strong, weak = torch.randn(240) + 4 * labels - 2, torch.randn(240) + labels - 0.5
    grid = search_grid(strong, weak, labels)
    assert len(grid["weights"]) == 1000
    assert grid["best"] > 0.8
    for index in (0, 317, 999):
        weight = grid["weights"][index]
        mean = weight * strong.sigmoid() + (1 - weight) * weak.sigmoid()
        torch.testing.assert_close(
            compute_weighted_logit(strong, weak, torch.tensor(weight)).sigmoid(), mean
        )
        assert grid["auc"][index] == pytest.approx(roc_auc_score(labels, mean), abs=1e-4)


def test_a_masked_gru_equals_the_torch_gru_of_that_width():
    torch.manual_seed(0)
    width, parameters = 5, torch.randn(1, gru.PARAMETER_COUNT) / 3
    *gates, output = (part[0] for part in gru.unpack_parameters(parameters))
    used = [part.unflatten(1, (3, gru.MAX_WIDTH))[..., :width].flatten(1) for part in gates]
    reference = torch.nn.GRU(gru.INPUT_SIZE, width, batch_first=True)
    values = [used[0].T, used[1][:width].T, used[2][0], used[3][0]]
    reference.load_state_dict(dict(zip(reference.state_dict(), values, strict=True)))
    sequences, base_logits = torch.randn(7, 4, gru.INPUT_SIZE), torch.randn(7)
    units = (torch.arange(gru.MAX_WIDTH) < width).float()[None, None]
    actual = gru.compute_logits(parameters, units, sequences[None], base_logits[None])[0]
    torch.testing.assert_close(
        actual, base_logits + (reference(sequences)[1][0] @ output[:width])[:, 0]
    )


def test_a_cost_depends_on_neither_other_candidates_nor_the_audit_fold(labels):
    sequences = torch.randn(240, 4, gru.INPUT_SIZE) + 0.3 * labels[:, None, None]
    fold, points = torch.arange(240) % folds.FOLD_COUNT, np.array([[0.7, 0.5, 0.2, 0.1], [0.1] * 4])
    batched = GruTuner(sequences, torch.zeros(240), labels, fold, 0).compute_costs(points)
    assert batched[0] < 0.3 < batched[1] < np.log(2)
    changed = torch.where(fold == folds.FOLD_COUNT - 1, 1 - labels, labels)
    alone = GruTuner(sequences, torch.zeros(240), changed, fold, 0).compute_costs(points[:1])
    assert alone[0] == pytest.approx(batched[0], abs=1e-4)
