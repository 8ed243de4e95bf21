"""The review page of the trained model, in a real browser."""

import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from tests.report.test_browser import A4_CONTENT_WIDTH, FIND_LAYOUT_DEFECTS, MEASURE_COLORS
from tests.samples import encode_image, scan_data, write_files

MARKUP = "<img src=x onerror=alert(1)>'\""


@pytest.fixture(scope="module")
def day(trained, run_predict, tmp_path_factory):
    """12 images of 8 lesions of 4 patients, a blank frame and a truncated file."""
    root = tmp_path_factory.mktemp("review")
    table = trained.test.table[~trained.model.score(trained.test.pixels).is_outlier]
    locations = table.drop_duplicates("group").groupby("label").head(6)["location"]
    files = {f"{index}.jpg": Path(each).read_bytes() for index, each in enumerate(locations)}
    patients = ["P1", "P2", "P3", MARKUP.replace('"', "")]
    rows = "".join(f"{n}.jpg,{patients[n % 4]},L{n % 8}\n" for n in range(12))
    files["visits.csv"] = f"file,patient_id,lesion_id\n{rows}"
    files[f"{MARKUP}.png"] = encode_image(Image.new("RGB", (60, 80), "blue"))
    files["cut.jpg"] = files["0.jpg"][:700]
    directory = write_files(root / "day", files)
    run_predict(directory, "--out", root / "review.html")
    scores = trained.model.predict(directory).set_index("image_id")
    return SimpleNamespace(directory=directory, page=root / "review.html", scores=scores)


@pytest.fixture(scope="module")
def drifted_page(run_predict, tinted_images, tmp_path_factory):
    path = tmp_path_factory.mktemp("review") / "review.html"
    run_predict(*sorted(tinted_images.iterdir())[:14], "--out", path)
    return path


@pytest.fixture
def open_file(browser):
    """Opens a page. Fails on any network request, console message, dialog or error."""
    pages, unexpected_events = [], []

    def open_file(path, **options):
        pages.append(page := browser.new_page(**options))
        page.goto(path.as_uri())
        for event in ("console", "dialog", "pageerror"):
            page.on(event, lambda details: unexpected_events.append(str(details)))
        page.on("request", lambda r: r.url.startswith("http") and unexpected_events.append(r.url))
        page.reload()
        return page

    yield open_file
    for page in pages:
        page.close()
    assert unexpected_events == []


def test_the_page_orders_and_groups_the_scores(open_file, day):
    page = open_file(day.page)
    scores = day.scores.loc[[str(n) for n in range(12)]].reset_index()
    lesions = scores.groupby(scores.index % 8)[["probability", "flagged"]].max()
    flagged_count = lesions["flagged"].sum() + day.scores["flagged"][MARKUP]
    assert page.inner_text("h1").startswith(f"{flagged_count} of 9 lesions")
    assert re.search(r"run first, which flags a score of 0\.\d{3}", page.inner_text("h1 + p"))
    assert re.match(r"\d{4}-\d\d-\d\d", page.inner_text(".date"))
    assert "day/cut.jpg: damaged" in page.inner_text("#unreadable")
    assert f"day/{MARKUP}.png" in page.text_content("#unfamiliar figcaption")

    ordered = lesions.sort_values("probability", ascending=False)
    expected = [
        [f"Lesion L{lesion}" for lesion in rows.index]
        for _, rows in ordered.groupby(ordered.index % 4, sort=False)
    ]
    groups = page.locator(".group").all()
    assert [group.locator(".ids b").all_text_contents() for group in groups] == expected
    assert page.text_content(".group .score b") == f"{ordered['probability'].iloc[0]:.3f}"
    assert page.locator("img:not([src^='data:'])").count() == 0
    assert "benign" not in page.text_content("main").lower()


def test_the_layers_and_the_large_view_work_without_scripts(open_file, day):
    lesion = open_file(day.page, java_script_enabled=False).locator(".group .lesion").first
    frame = lesion.locator(".frame").first
    for layer in ("outline", "heat-map"):
        assert frame.locator(f".{layer}").is_hidden()
        lesion.locator(f".show-{layer}").check()
        assert frame.locator(f".{layer}").bounding_box() == frame.bounding_box()
    width = frame.bounding_box()["width"]
    frame.click()
    assert frame.bounding_box()["width"] > max(1000, width)


def test_decisions_survive_a_reload_and_download_as_labels(open_file, day, tmp_path):
    page = open_file(day.page)
    assert page.is_disabled("#download")
    for lesion, label in [("L0", "melanoma"), ("L3", "other"), ("L5", "melanoma"), ("L5", "")]:
        page.locator(".lesion", has_text=f"Lesion {lesion}").locator(f"[value='{label}']").check()
    page.reload()
    assert page.inner_text("#progress") == "2 of 9 decided"
    page.select_option("#filter", "undecided")
    assert page.locator(".lesion:visible").count() == 7
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(table := tmp_path / download.value.suggested_filename)

    assert shlex.split(page.inner_text(".command"))[4:8] == [
        *("--data", str(day.directory), "--data", table.name)
    ]
    expected = {"0": "mel", "8": "mel", "3": "other", "11": "other"}
    for listing in (
        scan_data(day.directory, table),
        scan_data(day.directory, corrections=str(table)),
    ):
        assert {record.image_id: record.diagnosis for record in listing.records} == expected


def test_drift_is_said_before_the_photographs(open_file, drifted_page):
    assert "doesn't carry over" in open_file(drifted_page).inner_text("h1 + p + .notice.bad")


def test_a_page_without_a_score_lists_the_causes(open_file, run_predict, source, tmp_path):
    run_predict(source({"a.jpg": b""}), "--out", tmp_path / "review.html", exit_code=1)
    page = open_file(tmp_path / "review.html")
    assert page.inner_text("h1") == "No image could be scored."
    assert page.inner_text("#unreadable li") == "clinic/a.jpg: empty file"


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_fits_each_width_in_each_theme(open_file, day, drifted_page, scheme):
    for path in (day.page, drifted_page):
        page = open_file(path, color_scheme=scheme)
        luminance, contrast = page.evaluate(MEASURE_COLORS)
        assert (luminance < 0.1) == (scheme == "dark") and contrast >= 4.5
        page.add_style_tag(content=".lesion { content-visibility: visible }")
        for width in (390, 600, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(FIND_LAYOUT_DEFECTS) == []
            assert page.locator(".frame").last.bounding_box()["width"] >= 330


def test_print_has_every_lesion_and_closed_section_on_white(open_file, day):
    page = open_file(day.page, color_scheme="dark")
    page.select_option("#filter", "flagged")
    page.click("#unfamiliar summary")
    page.set_viewport_size({"width": A4_CONTENT_WIDTH, "height": 1000})
    page.emulate_media(media="print")
    assert page.evaluate(MEASURE_COLORS)[0] > 0.9
    assert page.evaluate(FIND_LAYOUT_DEFECTS) == []
    text = page.inner_text("main")
    assert text.count("Your diagnosis") == 9 and "Heat map. The regions" in text
    assert page.is_hidden(".toolbar")
