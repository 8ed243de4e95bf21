from datetime import UTC, datetime

import pytest

from melaflow.evaluation.comparison_records import ComparedRun, RunPair
from melaflow.evaluation.recommendation import recommend_run
from melaflow.records import Decision

LOST = Decision(verdict="rejected", reason="", champion="c", interval=(-0.03, 0.05))
BELOW_FLOOR = Decision(verdict="rejected", reason="")
BEAT_A = Decision(verdict="promoted", reason="", champion="a")
FEWER_FALSE_ALARMS = {"differences": {"intervals": {"specificity": (0.1, 0.2)}}}


def build_run(name, **values):
    defaults = {"decision": None, "target_sensitivity": 0.9, "target_status": "met"}
    fixed = {"published": datetime.now(UTC), "threshold": 0.1, "metrics": None, "by_source": {}}
    return ComparedRun(run=name, **fixed, **defaults | {"short_sources": []} | values)


@pytest.mark.parametrize(
    ("a", "b", "pair", "champion", "is_other_data", "expected"),
    [
        ({}, {}, {}, None, False, (None, "tie")),
        ({}, {}, {}, "b", False, ("b", "champion")),
        ({}, {}, {"leader": "b"}, "a", False, ("b", "auc")),
        ({}, {}, {"leader": "b", "worse_on": ["clinic"]}, "a", False, ("a", "champion")),
        ({}, {"decision": LOST}, {"leader": "b"}, "a", False, ("a", "gate")),
        ({}, {"decision": LOST}, {"leader": "b"}, "c", False, (None, "rejected")),
        ({}, {"decision": BELOW_FLOOR}, {"leader": "b"}, None, False, ("a", "gate")),
        ({}, {"decision": LOST}, {"leader": "b"}, "a", True, ("b", "auc")),
        ({}, {"decision": BEAT_A}, {}, "c", False, ("b", "gate")),
        ({}, {"decision": BEAT_A}, {}, "a", False, ("a", "champion")),
        ({"target_status": "short"}, {}, {"leader": "a"}, "a", True, ("b", "target")),
        ({"target_status": "short"}, {"target_status": "no_target"}, {}, None, True, (None, "tie")),
        ({}, {}, FEWER_FALSE_ALARMS, "a", True, ("b", "false_alarms")),
        ({}, {"short_sources": ["clinic"]}, FEWER_FALSE_ALARMS, None, True, (None, "tie")),
        ({}, {"target_sensitivity": 0.8}, FEWER_FALSE_ALARMS, None, True, (None, "tie")),
        ({}, {"target_status": "within_noise"}, FEWER_FALSE_ALARMS, None, True, (None, "tie")),
    ],
)
def test_the_first_criterion_that_leaves_one_run_decides(
    a, b, pair, champion, is_other_data, expected
):
    runs = [build_run("a", **a), build_run("b", **b)]
    pairs = [RunPair(run="b", baseline="a", images=100, **pair)]
    result = recommend_run(runs, pairs, champion, False, is_other_data)
    assert (result.run, result.basis) == expected
