"""`melaflow predict`, and prediction from Python."""

import base64
import csv
import io
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import melaflow
from melaflow.evaluation import drift
from melaflow.model.scoring import COLUMNS
from melaflow.report import review
from melaflow.store import open_store
from tests.samples import encode_image, make_image


def test_scores_keep_text_as_text_and_give_a_bad_file_an_error_and_no_overlay(
    trained, run_predict, source, tmp_path
):
    content = Path(trained.test.table["location"][0]).read_bytes()
    images = source({"=SUM(1,2).jpg": content, "0 cut.jpg": content[:700]})
    result = run_predict(images, "--overlays", tmp_path / "overlays")
    bad, good = csv.DictReader(io.StringIO(result.stdout))
    assert "Scored 1 image" in result.stderr and "1 unreadable" in result.stderr
    assert (bad["probability"], bad["flagged"]) == ("", "")
    assert "damaged" in bad["error"]
    assert (good["image_id"], good["error"]) == ("'=SUM(1,2)", "")
    assert (good["run"], float(good["threshold"])) == ("first", trained.model.thresholds["final"])
    assert good["flagged"] == str(float(good["probability"]) >= float(good["threshold"]))
    (overlay,) = (tmp_path / "overlays").iterdir()
    assert overlay.name.startswith("000002-")
    assert Image.open(overlay).size == (3 * 48, 48)


def test_drift_is_reported_with_the_adapt_command(run_predict, tinted_images, model_store):
    for images in ([tinted_images], tinted_images.iterdir()):
        note = run_predict(*images).stderr
        assert "doesn't carry over" in note
        assert shlex.split(note[note.index("melaflow adapt") :])[2:] == [
            *("--model", "first", "--data", str(tinted_images), "--store", str(model_store))
        ]


def test_a_long_stream_has_one_header_and_is_tested_on_a_sample(trained, run_predict, monkeypatch):
    monkeypatch.setattr(drift, "MAX_IMAGE_COUNT", 30)
    monkeypatch.setattr("melaflow.model.scoring.choose_batch_size", lambda _: 1)
    locations = trained.test.table["location"].tolist()
    assert len(locations) > 32
    result = run_predict(*locations)
    assert [row["path"] for row in csv.DictReader(io.StringIO(result.stdout))] == locations
    assert "resemble those that set" in result.stderr and "adapt" not in result.stderr


def test_a_doubtful_table_costs_only_the_grouping(run_predict, source, tmp_path):
    files = {f"{name}.png": encode_image(make_image(ord(name))) for name in "ab"}
    images = source(files | {"t.csv": "image,patient_id\na,P1\nb,ditto\n"})
    assert "Scored 2 images" in run_predict(images, "--out", tmp_path / "review.html").stderr
    page = (tmp_path / "review.html").read_text()
    assert "not grouped by patient or lesion" in page and "Patient P1" not in page


def test_a_page_of_too_many_images_is_refused(run_predict, tinted_images, tmp_path, monkeypatch):
    monkeypatch.setattr(review, "MAX_IMAGE_COUNT", 39)
    result = run_predict(tinted_images, "--out", tmp_path / "review.html", exit_code=1)
    assert "in parts" in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_page_holds_no_metadata_and_shows_a_photograph_upright(run_predict, source, tmp_path):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010E: "Jane Doe"})
    images = source({"a.jpg": encode_image(make_image(0, (64, 48)), "JPEG", exif=exif)})
    run_predict(images, "--out", tmp_path / "review.HTML")
    page = (tmp_path / "review.HTML").read_text()
    content = base64.b64decode(re.search(r'base64,([^"]+)', page)[1])
    assert Image.open(io.BytesIO(content)).size == (48, 64)
    assert b"Jane" not in content


def test_load_takes_a_store_a_run_or_a_model(trained, model_store):
    assert melaflow.load(model_store).run_name == "first"
    assert melaflow.load(model_store, "second").run_name == "second"
    assert melaflow.load(model_store / "runs/second/model").run_name == "second"
    assert trained.model.run_name is None
    with pytest.raises(melaflow.Refusal, match="needs a store"):
        melaflow.load(model_store / "runs/first", "second")


def test_load_takes_a_bucket(model_store, minio):
    store = open_store(f"{minio.bucket()}/store")
    for file in [model_store / "champion.json", *model_store.glob("runs/first/**/*.*")]:
        store.write(str(file.relative_to(model_store)), file.read_bytes())
    assert melaflow.load(store.location).run_name == "first"


def test_an_image_in_memory_scores_as_its_file(trained, tmp_path):
    jpeg, png = Path(trained.test.table["location"][0]), tmp_path / "a.png"
    Image.open(jpeg).save(png)
    array = np.asarray(Image.open(png))
    for path, others in [
        (jpeg, [jpeg.read_bytes(), Image.open(jpeg)]),
        (png, [array, Image.fromarray(array).convert("RGBA"), array[::-1].copy()[::-1]]),
    ]:
        table = trained.model.predict(iter([path, *others]))
        np.testing.assert_allclose(table["probability"], table["probability"][0], atol=1e-6)
        assert table["image_id"][1:3].tolist() == ["1", "2"]
        assert table["path"].notna().tolist() == [True] + [False] * len(others)
    sizes = [len(trained.model.predict(each)) for each in (array, np.stack([array] * 3), [])]
    assert sizes == [1, 3, 0]
    assert list(trained.model.predict([])) == COLUMNS


def test_unreadable_bytes_and_closed_images_get_an_error(trained):
    with Image.open(trained.test.table["location"][0]) as closed:
        pass
    table = trained.model.predict([b"text", closed, make_image(0)])
    assert table["error"].notna().tolist() == [True, True, False]
    assert table["probability"].isna().tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "Input 0 is of type NoneType"),
        (np.zeros((8, 8, 3)), "float64 of shape"),
        (np.zeros((3, 8, 8), np.uint8), r"uint8 of shape \(3, 8, 8\)"),
    ],
)
def test_predict_refuses_what_it_would_have_to_guess(trained, value, message):
    with pytest.raises(melaflow.Refusal, match=message):
        trained.model.predict(value)
