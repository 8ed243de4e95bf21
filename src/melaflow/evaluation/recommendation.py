"""Chooses the run to use, by applying criteria in order until one run is left."""

from itertools import product
from typing import Any

from melaflow.evaluation.comparison_records import ComparedRun, Recommendation, RunPair


def recommend_run(
    runs: list[ComparedRun],
    pairs: list[RunPair],
    champion: str | None,
    held: bool,
    is_other_data: bool,
) -> Recommendation:
    """`is_other_data` is for data about which the gate's verdicts and a hold say nothing."""
    by_name = {run.run: run for run in runs}
    auc_wins = [
        (pair.leader, pair.baseline if pair.leader == pair.run else pair.run)
        for pair in pairs
        if pair.leader and not pair.worse_on
    ]
    candidates, promotions = list(by_name), []
    if not is_other_data:
        if held and champion in by_name:
            return Recommendation(run=champion, basis="held", candidates=[champion])
        excluded = {run.run for run in runs if run.is_rejected}
        # A run that is worse than one that lost to a champion is no alternative either.
        defeated = [r.run for r in runs if r.is_rejected and r.decision and r.decision.interval]
        excluded |= {loser for winner, loser in auc_wins if winner in defeated}
        candidates = [name for name in by_name if name == champion or name not in excluded]
        if not candidates:
            return Recommendation(run=None, basis="rejected", candidates=[])
        promotions = [
            (run.run, run.decision.champion)
            for run in runs
            if run.decision and run.decision.verdict == "promoted"
            if run.decision.champion != champion  # That promotion was rolled back.
        ]

    short = [run.run for run in runs if run.target_status == "short"]
    on_target = [run.run for run in runs if run.target_status in ("met", "within_noise")]
    # Each criterion is a list of (winner, loser).
    criteria: dict[Any, list[Any]] = {
        "gate": promotions,
        "target": list(product(on_target, short)),
        "auc": auc_wins,
        "false_alarms": [win for pair in pairs for win in _list_specificity_wins(pair, by_name)],
        "champion": [(champion, name) for name in by_name if name != champion],
    }
    for basis, wins in criteria.items():
        losers = {loser for winner, loser in wins if winner in candidates}
        # Pairs are judged on different images, so their wins can form a cycle.
        candidates = [name for name in candidates if name not in losers] or candidates
        if len(candidates) == 1:
            return Recommendation(run=candidates[0], basis=basis, candidates=candidates)
    return Recommendation(run=None, basis="tie", candidates=candidates)


def _list_specificity_wins(pair: RunPair, runs: dict[str, ComparedRun]) -> list[tuple[str, str]]:
    """Fewer false alarms beyond noise count only for a run that meets a target at least as high."""
    interval = pair.differences and pair.differences.intervals["specificity"]
    if not interval or interval[0] <= 0 <= interval[1]:
        return []
    winner, loser = (pair.run, pair.baseline) if interval[0] > 0 else (pair.baseline, pair.run)
    targets = [runs[name].target_sensitivity or 0 for name in (winner, loser)]
    is_met = runs[winner].target_status == "met" and not runs[winner].short_sources
    return [(winner, loser)] if is_met and targets[0] >= targets[1] else []
