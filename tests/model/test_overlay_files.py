import numpy as np
import pytest
from PIL import Image

from melaflow.report.overlay_files import save_overlay


def save_solid_overlay(directory, image_value, heat_value):
    pixels = np.full((4, 4, 3), image_value, np.uint8)
    overlay = np.hstack([pixels, np.full_like(pixels, heat_value)])
    return save_overlay(overlay, pixels, directory, "000001-IMG")


def test_only_an_overlay_of_the_same_image_is_replaced(tmp_path):
    first = save_solid_overlay(tmp_path, 1, 10)
    content = first.read_bytes()
    second = save_solid_overlay(tmp_path, 2, 10)
    assert (second.name, first.read_bytes()) == ("000001-IMG.2.png", content)
    assert save_solid_overlay(tmp_path, 2, 20) == second
    assert save_solid_overlay(tmp_path, 1, 20) == first
    assert np.asarray(Image.open(first))[0, -1, 0] == 20
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("kind", ["annotated", "text", "symlink"])
def test_a_users_file_is_kept(tmp_path, kind):
    path = save_solid_overlay(tmp_path, 1, 10)
    if kind == "annotated":
        image = Image.open(path)
        image.putpixel((7, 3), (255, 0, 0))
        image.save(path)
    elif kind == "text":
        path.write_text("notes")
    else:
        path.symlink_to(path.rename(tmp_path / "elsewhere.png"))
    content = path.read_bytes()
    assert save_solid_overlay(tmp_path, 1, 20) != path
    assert path.read_bytes() == content


def test_an_identical_overlay_without_a_checksum_is_not_duplicated(tmp_path):
    path = save_solid_overlay(tmp_path, 1, 10)
    Image.fromarray(np.asarray(Image.open(path))).save(path)
    assert save_solid_overlay(tmp_path, 1, 10) == path
