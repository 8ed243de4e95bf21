"""With folds, all images outside the test set train, and each is scored by networks without it."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import melaflow
from melaflow.covd.member import CovdMember
from melaflow.dataset.folds import OUT_OF_FOLD_FILE, exclude_fold
from melaflow.dataset.partition import Partition
from melaflow.evaluation.metrics import compute_auc
from melaflow.evaluation.stored import Evaluation
from melaflow.model.blend import blend_members
from melaflow.settings import BlendSettings
from melaflow.sources.synthetic import generate_dataset
from melaflow.training.fold_ensemble import remove_fold_offsets
from melaflow.training.member import serialize_weights
from tests.registry.conftest import train_job

pytestmark = pytest.mark.slow
FOLD_COUNT = 3


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("folds")
    generate_dataset(root / "data", lesions=160)
    return train_job(root / "job", root / "data", folds=FOLD_COUNT)


def read_members(job):
    return [CovdMember.load(job.directory / f"member-{fold}")[0] for fold in range(FOLD_COUNT)]


def compute_logits(member, pixels):
    with torch.no_grad():
        return member.compute_output(torch.tensor(pixels)).logits["covd"].numpy()


def test_a_fold_trains_on_every_group_outside_itself_and_the_test_set(job):
    split = pd.read_parquet(job.directory / "record/split.parquet")
    assert split.groupby("group")["fold"].nunique().max() == 1
    assert ((split["fold"] == -1) == (split["split"] == "test")).all()
    for fold in range(FOLD_COUNT):
        with exclude_fold(job.directory / "train", fold) as directory:
            table = Partition.open(directory).table
        assert set(table["image_id"]) == set(split["image_id"][~split["fold"].isin([fold, -1])])
        assert 0 < table["holdout"].mean() < 0.5


def test_an_image_is_scored_by_the_network_that_left_out_its_fold(job):
    data = Partition.open(job.directory / "validation")
    scored = pd.read_parquet(job.directory / "history" / OUT_OF_FOLD_FILE)
    for fold, member in enumerate(read_members(job)):
        rows = (data.table["fold"] == fold).to_numpy()
        reported = torch.tensor(scored["probability"][rows].to_numpy()).logit()
        assert np.corrcoef(compute_logits(member, data.pixels[rows]), reported)[0, 1] > 1 - 1e-6


def test_a_folds_labels_choose_nothing_that_it_is_reported_with(job, tmp_path):
    validation = shutil.copytree(job.directory / "validation", tmp_path / "validation")
    table = pd.read_parquet(validation / "table.parquet")
    is_first = table["fold"] == 0
    table.assign(label=table["label"] ^ is_first).to_parquet(validation / "table.parquet")
    # In the reverse order, as a cluster may collect them.
    members = sorted(job.directory.glob("member-*"), reverse=True)
    blend_members(members, validation, BlendSettings(), model=tmp_path / "model", history=tmp_path)
    original, flipped = (
        pd.read_parquet(directory / OUT_OF_FOLD_FILE)[["probability", "flagged"]]
        for directory in (job.directory / "history", tmp_path)
    )
    assert flipped[is_first].equals(original[is_first])
    assert not flipped[~is_first].equals(original[~is_first])


def test_offsets_between_the_folds_networks_do_not_lower_the_out_of_fold_auc(job, tmp_path):
    members = []
    for fold, member in enumerate(read_members(job)):
        members.append(shutil.copytree(job.directory / f"member-{fold}", tmp_path / str(fold)))
        state = member.state_dict()
        [bias] = (key for key in state if key.endswith("head.bias"))
        state[bias][0] += 30 * (fold - 1)
        [file] = members[-1].glob("*.safetensors")
        file.write_bytes(serialize_weights(member))
    validation = job.directory / "validation"
    blend_members(members, validation, BlendSettings(), model=tmp_path / "model", history=tmp_path)
    original, shifted = (
        compute_auc(*pd.read_parquet(path / OUT_OF_FOLD_FILE)[["label", "probability"]].T.values)
        for path in (job.directory / "history", tmp_path)
    )
    assert shifted > original - 0.02 > 0.8


def test_fold_means_that_differ_within_noise_are_not_aligned():
    table = pd.DataFrame({"fold": [0, 0, 1, 1], "group": list("abcd")})
    logits = np.array([[-2, 1], [2, 1], [-1, 1], [3, 1]], np.float32)
    np.testing.assert_array_equal(remove_fold_offsets(logits, table), logits)


def test_the_stored_model_is_the_mean_of_the_folds(job):
    pixels = Partition.open(job.directory / "test").pixels
    model = melaflow.load(job.directory / "model")
    assert model.names == ["covd", "final"]
    mean = np.mean([compute_logits(member, pixels) for member in read_members(job)], 0)
    logits = torch.tensor(model.score(pixels).probabilities["final"]).logit()
    assert np.corrcoef(mean, logits)[0, 1] > 1 - 1e-6


def test_the_cross_validated_figures_cover_every_image(job):
    metrics = Evaluation.open(job.directory / "evaluation").metrics
    assert metrics.cross_validation.images == len(job.listing.records) > 3 * metrics.images


def test_the_gate_judges_on_all_images_if_the_test_set_is_too_small(job, directory_store):
    groups = Evaluation.open(job.directory / "evaluation").metrics.melanoma_groups
    first = job.publish(directory_store, "first", min_melanomas=groups + 1)
    assert first.decision.verdict == "promoted"
    assert "out-of-fold images" in first.decision.reason
    assert f"On all {len(job.listing.records)} images" in first.report_html
    # The champion has trained on these images, and is compared by its out-of-fold predictions.
    second = job.publish(directory_store, "second", min_melanomas=groups + 1).decision
    assert (second.images, second.difference) == (len(job.listing.records), 0)
