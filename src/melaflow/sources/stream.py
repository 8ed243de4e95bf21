"""A stream of decoded images, for scoring: threaded, in order and in bounded memory."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from melaflow import events
from melaflow.errors import Refusal, UnreadableFile
from melaflow.images import in_memory
from melaflow.images.decoder import decode_image
from melaflow.parallel import map_ordered
from melaflow.sources.file_types import detect_images, has_image_suffix, is_image
from melaflow.sources.files import File, FileReader, escape_name

type ImageInput = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | np.ndarray
"""The path of a file, directory, zip or s3:// prefix; a file's content; or decoded pixels."""
_PATH_TYPES = (str, os.PathLike)
_CONTENT_TYPES = (bytes, bytearray, memoryview)


class DecodedImage(NamedTuple):
    """`pixels` is None exactly when `error` is not blank. All text is valid UTF-8."""

    path: str
    """Blank for an image that was given in memory."""
    image_id: str
    pixels: np.ndarray | None
    error: str
    preview: Any = None
    """The result of `render_preview`, if `read_pixels` was given one."""


class ImageFiles(NamedTuple):
    images: list[File]
    others: list[File]


def list_image_files(sources: Sequence[str]) -> ImageFiles:
    """The files of directories, zips and s3:// prefixes. A file named by itself is an image."""
    result = ImageFiles([], [])
    with FileReader() as reader:
        for index, source in enumerate(sources):
            source_name = escape_name(source)
            files = list(reader.walk([source]))
            detect_images(files, reader)
            is_single_file = len(files) == 1 and len(files[0].parts) == 1
            previous_count = len(result.images)
            for file in files:
                file.source = index
                is_scored = is_single_file or is_image(file) or file.suffix == ".zip"
                (result.images if is_scored else result.others).append(file)
            image_count = len(result.images) - previous_count
            if not image_count:
                raise Refusal(f"There are no JPEG, PNG, BMP, TIFF or WebP images in {source_name}.")
            if image_count < len(files):
                events.emit_note(
                    f"Skipped in {source_name}, as non-images or masks: "
                    f"{len(files) - image_count:,} of {len(files):,} files."
                )
    return result


def list_image_locations(sources: Sequence[str]) -> list[str]:
    return [file.location for file in list_image_files(sources).images]


def stream_images(sources: Sequence[str], size: int) -> Iterator[DecodedImage]:
    return read_pixels(list_image_locations(sources), size)


def read_pixels(
    locations: Iterable[str], size: int, render_preview: Callable[[bytes], Any] | None = None
) -> Iterator[DecodedImage]:
    """`render_preview` receives the same bytes as the decoder, on the same thread."""
    with FileReader() as reader:

        def load_image(location: str) -> DecodedImage:
            path = escape_name(location)
            name, stem = PurePosixPath(path).name, PurePosixPath(path).stem
            try:
                content = reader.read(location)
                pixels = decode_image(content, size)
                preview = render_preview(content) if render_preview else None
            except UnreadableFile as error:
                return DecodedImage(path, stem, None, escape_name(str(error)))
            # As in training, the dot in a name such as `scan.001` does not start an extension.
            return DecodedImage(path, stem if has_image_suffix(name) else name, pixels, "", preview)

        yield from map_ordered(load_image, locations)


def stream_inputs(inputs: ImageInput | Iterable[ImageInput], size: int) -> Iterator[DecodedImage]:
    """The id of an image in memory is its index in `inputs`. A 4-dimensional array is a batch."""
    is_single = isinstance(inputs, (*_PATH_TYPES, *_CONTENT_TYPES)) or (
        isinstance(inputs, np.ndarray) and inputs.ndim < 4 and inputs.dtype.kind not in "OUT"
    )
    items: Iterable[Any] = inputs if isinstance(inputs, Iterable) and not is_single else [inputs]

    def decode_content(item: DecodedImage | tuple[str, bytes]) -> DecodedImage:
        if isinstance(item, DecodedImage):
            return item
        try:
            return DecodedImage("", item[0], decode_image(item[1], size), "")
        except UnreadableFile as error:
            return DecodedImage("", item[0], None, str(error))

    for is_path, run in groupby(enumerate(items), lambda pair: isinstance(pair[1], _PATH_TYPES)):
        if is_path:
            yield from stream_images([os.fspath(path) for _, path in run], size)
        else:
            # Serialised on this thread, since a generator may reuse its buffer or close its file.
            contents = (_serialize_input(str(index), item) for index, item in run)
            yield from map_ordered(decode_content, contents)


def _serialize_input(image_id: str, item: object) -> DecodedImage | tuple[str, bytes]:
    """The id and the content of a file, or the error of an unreadable image."""
    if isinstance(item, _CONTENT_TYPES):
        return image_id, bytes(item)
    image = in_memory.convert_array(item) if isinstance(item, np.ndarray) else item
    if not isinstance(image, Image.Image):
        raise Refusal(
            "predict takes paths, PIL images, uint8 arrays and the bytes of image files. "
            f"Input {image_id} is of type {type(item).__name__}."
        )
    try:
        return image_id, in_memory.serialize_image(image)
    except UnreadableFile as error:
        return DecodedImage("", image_id, None, str(error))
