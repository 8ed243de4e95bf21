"""The arithmetic optimisation algorithm (the paper's Eqs. 17 to 21), with late acceptance.

It searches the unit cube, because AOA's step is the midpoint of the bounds and vanishes on
symmetric ones. The paper names late acceptance hill climbing (LAHC) without a procedure: here a
few climbers start from the best point after each iteration, within the same budget.
"""

from collections.abc import Callable

import numpy as np

CostFunction = Callable[[np.ndarray], np.ndarray]
"""From (P, D) points to their (P,) costs, all at once."""

MU, ALPHA = 0.5, 5
MOA_RANGE = (0.2, 0.9)
_POPULATION_SIZE = 12
_CLIMBER_COUNT, _CLIMB_STEP_COUNT, _HISTORY_LENGTH = 4, 3, 2


class Trials:
    """A memoised cost function with a budget of evaluations. Repeated points are free."""

    def __init__(self, costs: CostFunction, budget: int) -> None:
        self._costs, self.budget = costs, budget
        self._cache: dict[tuple[float, ...], float] = {}

    def __len__(self) -> int:
        return len(self._cache)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Costs of the points; infinite for NaN and for those that the budget doesn't cover."""
        keys = [tuple(point) for point in points.round(9)]
        new = [key for key in dict.fromkeys(keys) if key not in self._cache]
        if new := new[: self.budget - len(self)]:
            costs = np.nan_to_num(self._costs(np.array(new)), nan=np.inf, posinf=np.inf)
            self._cache.update(zip(new, costs.tolist(), strict=True))
        return np.array([self._cache.get(key, np.inf) for key in keys])

    @property
    def best(self) -> np.ndarray:
        return np.array(min(self._cache, key=self._cache.__getitem__))

    @property
    def best_so_far(self) -> list[float]:
        return np.minimum.accumulate(list(self._cache.values())).tolist()


def minimize_cost(costs: CostFunction, dimensions: int, budget: int, seed: int) -> Trials:
    rng = np.random.default_rng(seed)
    trials = Trials(costs, budget)
    shape = (min(_POPULATION_SIZE, max(2, budget // 3)), dimensions)
    trials(rng.random(shape))
    while len(trials) < budget:
        # The spent fraction of the budget stands for the paper's t / T.
        spent = len(trials) / budget
        moa = MOA_RANGE[0] + spent * (MOA_RANGE[1] - MOA_RANGE[0])
        mop = 1 - spent ** (1 / ALPHA)
        r1, r2, r3 = rng.random((3, *shape))
        best = trials.best
        explored = np.where(r2 < 0.5, best / (mop + 1e-12) * MU, best * mop * MU)
        exploited = np.where(r3 < 0.5, best - mop * MU, best + mop * MU)
        trials(np.where(r1 > moa, explored, exploited).clip(0, 1))
        _run_hill_climbing(trials, rng, step_size=0.01 + mop * MU)
    return trials


def _run_hill_climbing(trials: Trials, rng: np.random.Generator, step_size: float) -> None:
    """LAHC: accept a step that is no worse than now, or than _HISTORY_LENGTH steps ago."""
    positions = np.tile(trials.best, (_CLIMBER_COUNT, 1))
    history = [trials(positions)] * _HISTORY_LENGTH
    for _ in range(_CLIMB_STEP_COUNT):
        proposed = (positions + rng.normal(0, step_size, positions.shape)).clip(0, 1)
        costs = trials(proposed)
        accepted = (costs <= history[-1]) | (costs <= history[-_HISTORY_LENGTH])
        positions = np.where(accepted[:, None], proposed, positions)
        history.append(np.where(accepted, costs, history[-1]))


def search_randomly(costs: CostFunction, dimensions: int, budget: int, seed: int) -> Trials:
    """Random search, the baseline for AOA."""
    trials = Trials(costs, budget)
    trials(np.random.default_rng([seed, 1]).random((budget, dimensions)))
    return trials
