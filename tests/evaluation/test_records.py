import json
import math
import tarfile
from pathlib import Path

from melaflow.evaluation.records import Estimates, Metrics
from melaflow.sources.synthetic import generate_dataset
from tests.evaluation.stub_model import evaluate_stub

RELEASED_STORE = Path(__file__).parents[1] / "released" / "version-1.tar.xz"


def assert_round_trip(content):
    assert json.loads(Metrics.from_bytes(content, "metrics.json").to_bytes()) == json.loads(content)


def test_metrics_of_release_0_1_round_trip():
    with tarfile.open(RELEASED_STORE) as archive:
        member = next(member for member in archive if member.name.endswith("/metrics.json"))
        assert_round_trip(archive.extractfile(member).read())


def test_metrics_with_external_data_round_trip_without_unset_keys(tmp_path):
    generate_dataset(tmp_path / "data", lesions=40)
    generate_dataset(tmp_path / "other", lesions=12, seed=1)
    evaluate_stub(tmp_path, tmp_path / "data", external=tmp_path / "other")
    content = (tmp_path / "evaluation/metrics.json").read_bytes()
    assert_round_trip(content)
    stored = json.loads(content)
    assert not stored.keys() & {"run", "skipped", "left_out_as_seen"}
    assert not stored["external"].keys() & {"run", "leaked", "external"}
    assert not stored["model"].keys() & {"members", "thresholds", "promises"}


def test_an_undefined_value_is_stored_as_null():
    estimates = Estimates(auc=math.nan, intervals={"auc": None})
    assert json.loads(estimates.to_bytes()) == {"auc": None, "intervals": {"auc": None}}
