"""JPEG decoding that detects lost image data.

libjpeg conceals the loss with grey or shifted blocks and issues a warning, which Pillow discards.
simplejpeg wraps the same library, gives the same pixels and raises the first warning.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import simplejpeg
from PIL import Image

from melaflow.errors import UnreadableFile

_COLOR_SPACES = {"L": "GRAY", "RGB": "RGB", "CMYK": "CMYK"}
_START_OF_IMAGE, _END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
_HUFFMAN_TABLES, _START_OF_SCAN = 0xC4, 0xDA
_FIRST_AC_TABLE, _END_OF_BLOCK = 0x10, 0x00
_METADATA_MARKERS = {*range(0xE0, 0xF0), 0xFE}
_SEGMENT_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_RESTART_MARKER = re.compile(rb"\xff([\xd0-\xd7])")
_SEQUENTIAL_SCAN_PARAMETERS = bytes([0, 63, 0])

_DATA_LOSS_WARNING = re.compile("Corrupt JPEG data|Premature end|Inconsistent progression")
_SURPLUS_WARNING = re.compile(r"(\d+) extraneous bytes before marker 0x(\w\w)")
# Some encoders leave bytes after a scan. So does a decoder that damage has desynchronised, but
# those are many and varied.
_MAX_SURPLUS_BYTES = 64
_ZERO_RUN, _ZERO_SECTOR = bytes(64), bytes(512)
_OVERWRITTEN = "part of the file is overwritten with zeros"
# A photograph's scan has nearly every byte value, and that of a repeating pattern has few.
_MIN_PHOTOGRAPH_BYTE_VALUES = 200


class _Segment(NamedTuple):
    marker: int
    header: bytes
    scan_data: bytes


def load_jpeg(image: Image.Image, content: bytes, is_reduced: bool) -> Image.Image:
    """The pixels of `image`, opened from `content`. Raises UnreadableFile on data loss.

    `is_reduced` is whether `Image.draft` has made `image.size` less than the stored size.
    """
    is_progressive = bool(image.info.get("progressive"))
    if is_progressive:
        scans = [each for each in _parse_segments(content) if each.marker == _START_OF_SCAN]
        _check_progression(scans, len(image.getbands()))
        _check_progressive_zero_runs(scans)
    elif _ZERO_RUN in content:
        _check_zero_runs(list(_parse_segments(content)))
    if image.mode != "CMYK":  # Pillow inverts CMYK as Adobe's convention requires
        width, height = image.size if is_reduced else (0, 0)
        try:
            pixels = simplejpeg.decode_jpeg(
                content, _COLOR_SPACES[image.mode], min_width=width, min_height=height
            )
        except ValueError:
            pass  # the warning may be harmless, and may hide a later one
        else:
            return Image.frombytes(image.mode, image.size, pixels.data)
    image.load()
    segments = list(_parse_segments(content))
    _check_restart_markers(segments)
    _check_scans(_build_minimal_stream(segments, is_progressive), _COLOR_SPACES[image.mode])
    return image


def _parse_segments(content: bytes) -> Iterator[_Segment]:
    """The segments of the first image, without the stray bytes between them."""
    match = _SEGMENT_MARKER.search(content)
    while match and match[0] != _END_OF_IMAGE:
        marker, start = match[0][1], match.start()
        end = start + 2 + int.from_bytes(content[start + 2 : start + 4])
        match = _SEGMENT_MARKER.search(content, end)
        scan_end = match.start() if match else len(content)
        scan_data = content[end:scan_end] if marker == _START_OF_SCAN else b""
        yield _Segment(marker, content[start:end], scan_data)


def _build_minimal_stream(segments: list[_Segment], is_progressive: bool) -> bytes:
    """A JPEG of `segments` whose headers give no warning."""
    parts = [_START_OF_IMAGE]
    for marker, header, scan_data in segments:
        if marker == _START_OF_SCAN and not is_progressive:
            # Some phones write other values, which libjpeg warns about and ignores.
            header = header[:-3] + _SEQUENTIAL_SCAN_PARAMETERS
        if marker not in _METADATA_MARKERS:
            parts += [header, scan_data]
    return b"".join([*parts, _END_OF_IMAGE])


def _check_scans(stream: bytes, color_space: str) -> None:
    try:
        simplejpeg.decode_jpeg(stream, color_space, min_width=1, min_height=1)
    except ValueError as error:
        # Other errors are for variants that only Pillow decodes, such as unusual subsampling.
        if _DATA_LOSS_WARNING.search(str(error)) and not _reports_padding(str(error), stream):
            raise _build_error(str(error)) from None


def _reports_padding(warning: str, stream: bytes) -> bool:
    """Whether `warning` is about surplus bytes that are few, or all of one value."""
    surplus = _SURPLUS_WARNING.search(warning)
    if not surplus:
        return False
    byte_count, marker = int(surplus[1]), bytes.fromhex(f"ff{surplus[2]}")
    return byte_count <= _MAX_SURPLUS_BYTES or any(
        stream.endswith(stream[match.start() - 1 : match.start()] * byte_count, 0, match.start())
        for match in re.finditer(re.escape(marker), stream)
    )


def _check_restart_markers(segments: list[_Segment]) -> None:
    """A hole that is filled with zeros can pass for padding, but breaks the markers' sequence."""
    for segment in segments:
        markers = b"".join(_RESTART_MARKER.findall(segment.scan_data))
        if any(marker % 8 != index % 8 for index, marker in enumerate(markers)):
            raise _build_error("a restart marker is missing")


def _check_zero_runs(segments: list[_Segment]) -> None:
    """Zeros from a lost disk sector are valid Huffman codes, so libjpeg may give no warning.

    An encoder writes a run of them only for a uniform area, and only if they code the end of a
    block. Otherwise they give every coefficient of several blocks the same non-zero value.
    """
    scans = [segment.scan_data for segment in segments if segment.marker == _START_OF_SCAN]
    if len(scans) != 1 or _ZERO_RUN not in scans[0].rstrip(b"\0"):
        return
    tables = b"".join(header[4:] for marker, header, _ in segments if marker == _HUFFMAN_TABLES)
    # A table is its id, 16 counts of codes by length, and the symbols in the order of their codes.
    while len(tables) > 17:
        if tables[0] == _FIRST_AC_TABLE and tables[17] != _END_OF_BLOCK:
            raise _build_error(_OVERWRITTEN)
        tables = tables[17 + sum(tables[1:17]) :]


def _check_progressive_zero_runs(scans: list[_Segment]) -> None:
    """A progressive AC scan codes a uniform area as one run length, not as zeros."""
    for _, header, scan_data in scans:
        is_ac_scan = header[-3] > 0
        has_hole = is_ac_scan and _ZERO_SECTOR in scan_data.rstrip(b"\0")
        if has_hole and len(set(scan_data)) >= _MIN_PHOTOGRAPH_BYTE_VALUES:
            raise _build_error(_OVERWRITTEN)


def _check_progression(scans: list[_Segment], component_count: int) -> None:
    """libjpeg gives no warning for a progressive JPEG that ends between two scans."""
    complete: set[tuple[int, int]] = set()
    for _, header, _ in scans:
        first, last, approximation = header[-3:]
        if approximation & 0x0F == 0:
            components = header[5:-3:2]
            complete.update((c, k) for c in components for k in range(first, last + 1))
    if len(complete) < 64 * component_count:
        raise _build_error("truncated before its last progressive scan")


def _build_error(cause: str) -> UnreadableFile:
    return UnreadableFile(f"damaged image: the JPEG has lost image data ({cause})")
