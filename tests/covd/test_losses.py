"""The vectorised losses and the miner, against the paper's equations written out with loops."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from melaflow import covd
from melaflow.covd.settings import CovdSettings
from melaflow.covd.step import build_objective

seeds = st.integers(0, 2**31)
constants = st.fixed_dictionaries(
    {name: st.floats(0.1, 5) for name in ("alpha", "beta", "m1", "m2")}
)


def compute_off_diagonal_norm(z, mu):
    """Eqs. 4 and 5, with the explicit d×d matrix."""
    c = torch.outer(z - mu, z - mu)
    return torch.linalg.matrix_norm(c - torch.diag(torch.diag(c)))


def compute_equation_3(positives, negatives, mu, alpha, beta, m1, m2):
    rows = [(z, 1) for z in positives] + [(z, 0) for z in negatives]
    return sum(
        y * torch.dist(z, mu) ** 2 / m1
        + (1 - y) * (alpha - torch.dist(z, mu) / m1).relu() ** 2
        + beta * y * compute_off_diagonal_norm(z, mu) ** 2 / m2
        + beta * (1 - y) * (alpha - compute_off_diagonal_norm(z, mu) / m2).relu() ** 2
        for z, y in rows
    ) / len(rows)


def compute_equation_6(positives, negatives, mu, alpha, beta, m1, m2):
    return sum(
        ((torch.dist(p, mu) ** 2 - torch.dist(n, mu) ** 2) / m1 + alpha).relu()
        + beta
        * (
            (compute_off_diagonal_norm(p, mu) ** 2 - compute_off_diagonal_norm(n, mu) ** 2) / m2
            + alpha
        ).relu()
        for p, n in zip(positives, negatives, strict=True)
    ) / len(positives)


def mine_with_loop(features, melanoma, flagged, m1=1.0, m2=1.0):
    """Eqs. 10, 12 and 13."""
    rows = range(len(features))
    if not melanoma.any():
        return [], []
    mu = features[melanoma].mean(0)
    distances = [
        torch.dist(z, mu) / m1**0.5 + compute_off_diagonal_norm(z, mu) / m2**0.5 for z in features
    ]
    mean_distance = sum(distances[i] for i in rows if melanoma[i]) / melanoma.sum()
    positives = [
        i for i in rows if melanoma[i] and (not flagged[i] or distances[i] > mean_distance)
    ]
    negatives = [i for i in rows if not melanoma[i] and flagged[i]]
    k = min(len(positives), len(negatives))
    return sorted(positives, key=lambda i: -distances[i])[:k], sorted(
        negatives, key=distances.__getitem__
    )[:k]


def build_batch(seed, rows=24, melanoma_count=7):
    torch.manual_seed(seed)
    melanoma = torch.randperm(rows) < melanoma_count
    return torch.randn(rows, 6, dtype=torch.float64), melanoma, torch.rand(rows) < 0.5


LOSSES_AND_REFERENCES = [
    (covd.contrastive_loss, compute_equation_3),
    (covd.triplet_loss, compute_equation_6),
]


@pytest.mark.parametrize(("vectorized", "reference"), LOSSES_AND_REFERENCES)
@given(seeds, st.integers(1, 5), st.integers(2, 24), st.floats(0.02, 2), constants)
def test_a_loss_and_its_gradients_match_the_paper(vectorized, reference, seed, k, d, scale, values):
    torch.manual_seed(seed)
    inputs = [
        (torch.randn(shape, dtype=torch.float64) * scale).requires_grad_()
        for shape in [(k, d), (k, d), (d,)]
    ]
    actual, expected = vectorized(*inputs, **values), reference(*inputs, **values)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs), torch.autograd.grad(expected, inputs)
    )


@pytest.mark.parametrize(("vectorized", "reference"), LOSSES_AND_REFERENCES)
def test_bf16_features_are_computed_in_float32(vectorized, reference):
    torch.manual_seed(0)
    inputs = [(torch.randn(shape) / 40).bfloat16() for shape in [(4, 512), (4, 512), (512,)]]
    with torch.autocast("cpu", torch.bfloat16):
        actual = vectorized(*inputs)
    expected = reference(*(tensor.double() for tensor in inputs), 1, 1, 1, 1)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("loss", [covd.contrastive_loss, covd.triplet_loss])
def test_gradients_are_finite_at_the_center_and_the_loss_is_zero_without_pairs(loss):
    rows = torch.ones(2, 5, requires_grad=True)
    loss(rows, rows, torch.ones(5)).backward()
    assert rows.grad.isfinite().all()
    assert loss(rows[:0], rows[:0], torch.ones(5)) == 0


# One or two melanomas are all equally far from their mean, which leaves "far" to rounding.
@given(seeds, st.sampled_from([0, 3, 5, 12, 20, 24]), st.floats(0.2, 5), st.floats(0.2, 5))
def test_the_miner_matches_a_plain_loop(seed, melanoma_count, m1, m2):
    inputs = build_batch(seed, melanoma_count=melanoma_count)
    mined = covd.mine(*inputs, m1=m1, m2=m2)
    actual = mined.positives[mined.paired].tolist(), mined.negatives[mined.paired].tolist()
    assert actual == mine_with_loop(*inputs, m1, m2)


@pytest.mark.parametrize("name", ["contrastive", "triplet", "covd_contrastive", "covd_triplet"])
def test_embedding_loss_equals_the_equation_on_the_mined_rows(name):
    features, melanoma, flagged = build_batch(3)
    unit = torch.nn.functional.normalize(features)
    positives, negatives = mine_with_loop(unit, melanoma, flagged)
    center, beta = unit[melanoma].mean(0), 1
    if not name.startswith("covd"):
        center, beta = unit[melanoma][covd.covd_distance(unit[melanoma], center).argmin()], 0
    reference = compute_equation_3 if name.endswith("contrastive") else compute_equation_6
    expected = reference(unit[positives], unit[negatives], center, 1, beta, 1, 1)
    assert expected > 0
    torch.testing.assert_close(covd.embedding_loss(features, melanoma, flagged, name), expected)
    assert covd.embedding_loss(features, torch.zeros_like(melanoma), flagged, name) == 0


def test_the_embedding_loss_gives_the_classifier_layer_no_gradient():
    features, melanoma, _ = build_batch(0)
    features, classes, head = features.float(), (~melanoma).long(), torch.nn.Linear(6, 2)

    def compute_gradients(loss):
        objective = build_objective(classes, CovdSettings(covd_loss=loss))
        value = objective((head(features.requires_grad_()), features), classes)
        return torch.autograd.grad(value, [head.weight, features])

    plain, with_covd = compute_gradients("none"), compute_gradients("covd_contrastive")
    assert torch.equal(plain[0], with_covd[0])
    assert not torch.allclose(plain[1], with_covd[1])
