import pytest

from melaflow.errors import Refusal
from melaflow.pipelines.cluster.cron import convert_to_kfp_cron


@pytest.mark.parametrize(
    ("cron", "expected"),
    [
        ("0 3 * * *", "0 0 3 * * *"),
        ("  */15  08-18/2 1,15 JAN-jun Mon-Fri ", "0 */15 08-18/2 1,15 jan-jun mon-fri"),
        ("0 3 * * 7", "0 0 3 * * 0"),
        ("0 3 * * 5-7", "0 0 3 * * 0,5,6"),
        ("0 3 * * 1-7/3", "0 0 3 * * 0,1,4"),
        ("@weekly", "0 0 0 * * 0"),
    ],
)
def test_standard_cron_gains_seconds_and_sunday_becomes_zero(cron, expected):
    assert convert_to_kfp_cron(cron) == expected


@pytest.mark.parametrize(
    ("cron", "cause"),
    [
        ("0 0 3 * * 1", "not five fields"),
        ("weekly", "not five fields"),
        ("60 3 * * 1", "'60' is not a valid cron minute"),
        ("0 3 0 * 1", "'0' is not a valid cron day of the month"),
        ("0 3 * * monday", "'monday' is not a valid cron day of the week"),
        ("0 9-3 * * 1", "'9-3' is not a valid cron hour"),
        ("*/0 3 * * 1", "is not a valid cron minute"),
    ],
)
def test_anything_else_is_refused(cron, cause):
    with pytest.raises(Refusal, match=cause):
        convert_to_kfp_cron(cron)
