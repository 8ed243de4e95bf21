import base64
import hashlib
import io

import numpy as np
import pandas as pd
from PIL import Image

from melaflow.dataset.partition import Partition
from melaflow.report import gallery, photographs
from tests.evaluation.stub_model import StubModel


def render_misses(path, count):
    """`count` missed melanomas, whose original file is `path`."""
    table = pd.DataFrame({"image_id": map(str, range(count)), "group": range(count)}).assign(
        location=str(path),
        content_hash=hashlib.sha256(b"original").hexdigest()
        if path.suffix == ".changed"
        else hashlib.sha256(path.read_bytes()).hexdigest(),
        **{"label": 1, "flagged": False, "probability": 0.1, "diagnosis": "mel", "source": "a"},
    )
    partition = Partition(table, np.zeros((count, 48, 48, 3), np.uint8), None)
    return gallery.render_gallery(StubModel(has_segmenter=False), partition, table).misses


def get_size(case):
    return Image.open(io.BytesIO(base64.b64decode(case.image.partition(",")[2]))).size


def test_photographs_keep_their_proportions_and_shrink_to_the_budget(tmp_path, monkeypatch):
    noise = np.random.default_rng(0).integers(256, size=(150, 200, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((1200, 900)).save(tmp_path / "a.jpg")
    monkeypatch.setattr(gallery, "_BUDGET_BYTES", 500_000)
    assert get_size(render_misses(tmp_path / "a.jpg", 1)[0]) == (768, 576)
    misses = render_misses(tmp_path / "a.jpg", 6)
    assert len(misses) == 6
    assert sum(len(case.image + case.heat) for case in misses) <= 500_000


def test_a_file_that_has_changed_is_never_shown_under_the_old_score(tmp_path):
    Image.new("RGB", (300, 200)).save(tmp_path / "a.changed", "PNG")
    assert get_size(render_misses(tmp_path / "a.changed", 1)[0]) == (48, 48)


def test_a_blank_heat_map_is_left_out():
    assert photographs.encode_heat_map(np.zeros((48, 48), np.float32)) is None
