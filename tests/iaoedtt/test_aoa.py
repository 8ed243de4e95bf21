import numpy as np
import pytest

from melaflow.iaoedtt import aoa

OPTIMUM = np.array([0.81, 0.13, 0.66, 0.29, 0.92])


def compute_sphere_cost(points):
    return ((points - OPTIMUM) ** 2).sum(1)


@pytest.mark.parametrize("seed", range(5))
def test_aoa_finds_a_shifted_optimum_better_than_random_search(seed):
    trials = aoa.minimize_cost(compute_sphere_cost, 5, 1000, seed)
    assert np.abs(trials.best - OPTIMUM).max() < 0.03
    assert (
        trials.best_so_far[-1]
        < aoa.search_randomly(compute_sphere_cost, 5, 1000, seed).best_so_far[-1] / 10
    )


@pytest.mark.parametrize("budget", [4, 13, 36, 121])
def test_exactly_the_budget_is_evaluated_without_repeated_points(budget):
    evaluated = []

    def compute_costs(points):
        evaluated.extend(map(tuple, points))
        return points.sum(1)  # Best in a corner, where clipped candidates coincide.

    aoa.minimize_cost(compute_costs, 2, budget, 0)
    assert len(evaluated) == len(set(evaluated)) == budget


def test_a_candidate_that_diverges_is_never_the_best():
    trials = aoa.minimize_cost(
        lambda p: np.where(p[:, 0] > 0.5, np.nan, compute_sphere_cost(p)), 5, 100, 0
    )
    assert trials.best[0] <= 0.5
