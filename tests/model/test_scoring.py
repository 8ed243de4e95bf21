import json
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

import melaflow
from melaflow.dataset.partition import Partition
from melaflow.evaluation.drift import detect_drift
from melaflow.evaluation.metrics import compute_auc
from melaflow.iaoedtt import steps
from melaflow.iaoedtt.segmenter import Segmenter
from melaflow.model.blend import blend_members
from melaflow.model.threshold import choose_threshold
from melaflow.sources.stream import stream_inputs
from melaflow.training.examples import RowReader


def test_the_model_has_learnt_to_classify_and_to_segment(trained):
    scores, expected_masks = trained.model.score(trained.test.pixels), trained.test.masks > 0
    assert list(scores.probabilities) == [
        *("resnet50", "elasticnet", "ensemble", "aoa_gru", "covd", "final")
    ]
    assert compute_auc(trained.test.table["label"].to_numpy(), scores.probabilities["final"]) > 0.8
    assert (
        2 * (scores.masks & expected_masks).sum() / (scores.masks.sum() + expected_masks.sum())
        > 0.85
    )


def test_an_image_s_score_doesn_t_depend_on_its_batch(trained):
    together = trained.model.score(trained.test.pixels).probabilities["final"]
    alone = trained.model.predict(trained.test.table["location"][5])
    assert alone["probability"].item() == pytest.approx(together[5], abs=1e-5)


def test_predict_runs_no_member_without_weight_and_gives_the_evaluated_probabilities(trained):
    model, pixels = melaflow.load(trained.directory), trained.test.pixels[:4]
    model.network.calibration.weight[-1] = torch.tensor([0, 0, 0, 0, 1.0])
    expected, calls = model.score(pixels), []
    model.network.member_list[0].ensemble.register_forward_pre_hook(lambda *_: calls.append(1))
    scores = model.predict(list(pixels))
    assert scores["probability"].tolist() == expected.probabilities["final"].tolist()
    assert scores["unfamiliar"].tolist() == expected.is_outlier.tolist()
    assert not calls
    [batch] = model.predict_batches(stream_inputs(list(pixels), 48), with_masks=True)
    assert calls and (batch.masks == expected.masks).all()


def test_blank_frames_and_ordinary_photos_are_out_of_distribution_and_test_images_are_not(trained):
    photos = [np.asarray(Image.fromarray(p).resize((48, 48))) for p in load_sample_images().images]
    blanks = [np.full((48, 48, 3), c, np.uint8) for c in (0, 255, (210, 160, 140))]
    assert trained.model.score(np.stack(photos + blanks)).is_outlier.all()
    assert trained.model.score(trained.test.pixels).is_outlier.mean() < 0.1


def test_a_saved_model_finds_drift_in_tinted_images_and_none_in_its_test_images(trained):
    pixels, groups = trained.test.pixels, trained.test.table["group"]
    assert detect_drift(trained.model, pixels, groups).status == "no_drift"
    tinted = (pixels * [0.8, 0.9, 1]).astype(np.uint8)
    assert detect_drift(trained.model, tinted, groups).status == "drift"
    assert detect_drift(trained.model, tinted, groups[:0]).status == "too_few"


def edit_description(directory, **changes):
    file = directory / "model.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def corrupt_weights(directory):
    with (directory / "weights.safetensors").open("r+b") as file:
        file.seek(-5, 2)
        byte = file.read(1)
        file.seek(-5, 2)
        file.write(bytes([byte[0] ^ 1]))


REMOTE_BACKBONE_CONFIG = {"backbone": "hf-hub:timm/resnet18", "classes": 2, "size": 48, "views": 1}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (corrupt_weights, "damaged.*weights.safetensors doesn't match"),
        (lambda directory: (directory / "drift.safetensors").write_text(""), "damaged.*drift"),
        (lambda directory: (directory / "seen.parquet").unlink(), "damaged"),
        (lambda directory: (directory / "model.json").write_text("{"), "damaged"),
        (lambda directory: (directory / "model.json").unlink(), "holds no model"),
        (lambda directory: edit_description(directory, format_version=2), "Upgrade melaflow"),
        (lambda directory: edit_description(directory, thresholds={}), "damaged"),
        (lambda directory: edit_description(directory, image_size=0), "damaged.*image_size"),
        (lambda f: edit_description(f, thresholds={"final": 2}), "damaged.*thresholds.final"),
        (
            lambda f: edit_description(
                f, members=[{"method": "covd", "config": REMOTE_BACKBONE_CONFIG}]
            ),
            "incompatible.*no backbone",
        ),
    ],
)
def test_a_damaged_or_newer_model_is_refused(trained, tmp_path, damage, message):
    damage(shutil.copytree(trained.directory / "model", tmp_path / "copy"))
    with pytest.raises(melaflow.Refusal, match=message):
        melaflow.load(tmp_path / "copy")


def test_a_renamed_weight_is_an_incompatibility_with_both_versions(trained, tmp_path, monkeypatch):
    copy = shutil.copytree(trained.directory / "model", tmp_path / "copy")
    edit_description(copy, versions={"timm": "0.9.9"})
    create_model = timm.create_model

    def create_renamed_model(*arguments, **options):
        model = create_model(*arguments, **options)
        model.stem_norm = model.bn1
        return model

    monkeypatch.setattr(timm, "create_model", create_renamed_model)
    with pytest.raises(melaflow.Refusal, match="incompatible") as raised:
        melaflow.load(copy)
    message = str(raised.value).replace(str(copy), "")
    assert f"timm {timm.__version__}" in message and "timm 0.9.9" in message
    assert "damaged" not in message


def test_without_calibration_the_threshold_is_one_half_on_the_raw_output(trained, tmp_path):
    settings = trained.settings.model_copy(update={"calibrate": False})
    validation, member = trained.directory / "validation", trained.directory / "covd"
    blend_members([member], validation, settings, model=tmp_path / "model", history=tmp_path)
    model = melaflow.load(tmp_path)
    scores = model.score(trained.test.pixels[:4]).probabilities
    raw = model.network.member_list[0](
        RowReader((trained.test.pixels, np.arange(4))).read(range(4))
    ).cpu()
    assert model.thresholds == {"covd": 0.5, "final": 0.5}
    np.testing.assert_allclose(scores["final"], raw, atol=1e-6)


def test_without_masks_the_u_net_learns_from_pseudo_masks(trained, tmp_path):
    train = shutil.copytree(trained.directory / "train", tmp_path / "train")
    table = Partition.open(train).table
    # The U-Net trains outside the holdout: on 24 images, in 3 steps per epoch.
    table.assign(has_mask=False, holdout=table.index >= 24).to_parquet(train / "table.parquet")
    root, settings = trained.directory, trained.settings.model_copy(update={"unet_epochs": 6})
    steps.train_unet(train, root / "mask_source", root / "gabor", settings, tmp_path / "unet")
    segmenter, history = Segmenter.load(tmp_path / "unet")
    assert segmenter.config["pseudo_masks"]
    assert history["curves"]["unet"]["loss"][-1] < history["curves"]["unet"]["loss"][0] / 2


@pytest.mark.parametrize("melanomas", [0, 2, 12])
def test_a_deciding_source_sets_the_threshold_alone_only_with_enough_melanomas(
    trained, tmp_path, melanomas
):
    validation = shutil.copytree(trained.directory / "validation", tmp_path / "validation")
    data = Partition.open(validation)
    score = trained.model.score(data.pixels).probabilities["covd"]
    highest_scoring = np.argsort(-score * data.table["label"].to_numpy())[:melanomas]
    clinic = (data.table["label"] == 0) | data.table.index.isin(highest_scoring)
    table = data.table.assign(source=np.where(clinic, "clinic", "public"))
    table.to_parquet(validation / "table.parquet")
    # At this confidence, 7 groups can promise the target.
    changes = {"deciding_source": "clinic", "sensitivity_confidence": 0.5}
    settings = trained.settings.model_copy(update=changes)
    blend_members(
        [trained.directory / "covd"],
        validation,
        settings,
        model=tmp_path / "model",
        history=tmp_path,
    )
    threshold = melaflow.load(tmp_path).thresholds["covd"]
    others = settings.model_copy(update={"deciding_source": ""})
    pooled, _ = choose_threshold(score, table, others)
    assert (
        threshold > pooled + 0.01 if melanomas == 12 else threshold == pytest.approx(pooled, 1e-4)
    )
