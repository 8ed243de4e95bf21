"""Detection of whether a push updates the data set at its destination, or would overwrite another.

Names can't decide that: two clinics may both have `export/IMG_0.jpg`. The evidence is which images
are identical on both sides, and which directory each object was last pushed from.
"""

import hashlib
import json
import mimetypes
import socket
from collections import Counter
from pathlib import Path
from typing import Literal, NamedTuple

from melaflow.errors import Refusal
from melaflow.sources.files import File, FileReader
from melaflow.store import Store
from melaflow.store.interface import PRIVATE

_ORIGINS_KEY = f"{PRIVATE}/push-origins.json"

Change = Literal["added", "unchanged", "appended", "replaced"]


class Upload(NamedTuple):
    key: str
    file: File
    change: Change


def compute_origin(source: str) -> str:
    """A digest of this host and the directory that is, or holds, `source`."""
    path = Path(source).expanduser().resolve()
    directory = path if path.is_dir() else path.parent
    return hashlib.sha256(ascii((socket.gethostname(), str(directory))).encode()).hexdigest()[:16]


def read_origins(store: Store) -> dict[str, str]:
    """Each key's origin. Objects that were uploaded by other means have none."""
    try:
        return dict(json.loads(store.read(_ORIGINS_KEY)))
    except (KeyError, ValueError, TypeError):
        return {}


def record_origin(store: Store, origin: str, uploads: list[Upload]) -> None:
    origins = {key: other for key, other in read_origins(store).items() if other != origin}
    origins |= {upload.key: origin for upload in uploads}
    store.write(_ORIGINS_KEY, json.dumps(origins).encode())


def contains_images(name: str) -> bool:
    """Whether the file `name` is an image or a zip."""
    return _is_image(name) or _is_zip(name)


def refuse_other_data_set(store: Store, origin: str, uploads: list[Upload], keys: set[str]) -> None:
    """Raise Refusal if `uploads` would replace remote `keys` that may be another data set's."""
    replaced = [upload.key for upload in uploads if upload.change == "replaced"]
    if replaced and not _is_same_data_set(store, origin, uploads, keys):
        raise Refusal(
            f"{store.location} seems to hold another data set: this push would replace "
            f"{len(replaced):,} of its files, such as {replaced[0]!r}. Nothing was uploaded. Give "
            "this data set its own DESTINATION, such as s3://BUCKET/data/CLINIC. If it is a new "
            "version of the same data set, add --overwrite."
        )


def _is_same_data_set(store: Store, origin: str, uploads: list[Upload], keys: set[str]) -> bool:
    origins = read_origins(store)
    previous_origins = {
        origins.get(upload.key) for upload in uploads if upload.change == "replaced"
    }
    if not any(contains_images(upload.key) for upload in uploads):
        return previous_origins == {origin}
    counts = {upload.key: _compare_images(store, upload) for upload in uploads}
    # The files of another directory are replaced only by a source that has all of its images.
    other_origins = previous_origins - {origin, None}
    for key in filter(contains_images, keys):
        is_lost = key not in counts or counts[key]["different"] or counts[key]["absent"]
        if is_lost and origins.get(key) in other_origins:
            return False
    total = sum(counts.values(), Counter[str]())
    return total["identical"] > total["different"]


def _compare_images(store: Store, upload: Upload) -> Counter[str]:
    """Count the remote object's images that are `identical`, `different` or `absent` locally."""
    if upload.change == "added" or not contains_images(upload.key):
        return Counter()
    if upload.change == "unchanged":
        return Counter(identical=1)
    if not _is_zip(upload.key):
        return Counter(different=1)
    try:
        remote, local = map(_list_zip_images, (store.locate(upload.key), upload.file.location))
    except Refusal:
        return Counter(different=1)
    return Counter(
        "absent" if name not in local else "identical" if local[name] == checksum else "different"
        for name, checksum in remote.items()
    )


def _list_zip_images(location: str) -> dict[tuple[str, ...], str]:
    with FileReader() as reader:
        return {f.parts[1:]: f.checksum for f in reader.walk([location]) if _is_image(f.name)}


def _is_image(name: str) -> bool:
    return mimetypes.types_map.get(Path(name).suffix.lower(), "").startswith("image/")


def _is_zip(name: str) -> bool:
    return name.lower().endswith(".zip")
