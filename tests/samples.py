"""Small data sets for tests, and the shortest way to read one."""

import functools
import io
import json
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from melaflow.dataset.ingest import ingest_listing
from melaflow.dataset.partition import Partition
from melaflow.errors import Refusal
from melaflow.settings import DataSettings, IngestSettings
from melaflow.sources.connected_components import find_components
from melaflow.sources.listing import scan_sources


def make_image(seed, size=(64, 48)):
    """A smooth image that is unlike that of any other seed."""
    coarse = np.random.default_rng(seed).integers(40, 216, (18, 18, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encode_image(image, kind="PNG", **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


@functools.cache
def make_jpeg(seed, size=(64, 48)):
    return encode_image(make_image(seed, size), "JPEG", quality=90)


def make_corner_mask(size=(64, 48)):
    """A mask of the top left quarter."""
    mask = np.zeros(size[::-1], bool)
    mask[: size[1] // 2, : size[0] // 2] = True
    return mask


MASK = encode_image(Image.fromarray(make_corner_mask()))


def make_zip(files, compression=zipfile.ZIP_DEFLATED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", compression) as archive:
        for name, member in files.items():
            archive.writestr(name, member)
    return content.getvalue()


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def make_clinic_files(count=4, start=0):
    """Images a0, a1, ... and their table. Every other one is a melanoma."""
    numbers = range(start, start + count)
    rows = "".join(f"a{n},{'nevus' if n % 2 else 'melanoma'}\n" for n in numbers)
    return {f"a{n}.jpg": make_jpeg(n) for n in numbers} | {"labels.csv": "image,label\n" + rows}


def make_dataset(header, rows):
    """Nevus images a0, a1, ... whose table has the further columns `header`, filled by `rows`."""
    lines = [f"a{index},nevus,{row}\n" for index, row in enumerate(rows)]
    return make_clinic_files(len(lines)) | {"labels.csv": f"image,label,{header}\n{''.join(lines)}"}


def count_groups(*sources, **settings):
    """The number of groups that the ids alone give."""
    return len(
        set(find_components([record.links for record in scan_data(*sources, **settings).records]))
    )


def scan_data(*sources, **settings):
    return scan_sources(DataSettings(data=[str(source) for source in sources], **settings))


def read_diagnoses(*sources, **settings):
    return {record.image_id: record.diagnosis for record in scan_data(*sources, **settings).records}


def ingest_sources(out, *sources, **settings):
    ingest_listing(scan_data(*sources, **settings), IngestSettings(image_size=32), out)
    partition = Partition.open(out)
    summary = json.loads((out / "summary.json").read_text())
    return SimpleNamespace(
        directory=out,
        table=partition.table.set_index("image_id"),
        pixels=partition.pixels,
        masks=partition.masks,
        summary=summary,
        left_out={entry["reason"]: entry["images"] for entry in summary["left_out"]},
    )


def capture_refusal(action, *arguments, **options):
    with pytest.raises(Refusal) as raised:
        action(*arguments, **options)
    return str(raised.value)
