"""Parsing of pixels in JSON, and the memory that it takes."""

import json
import tracemalloc

import numpy as np
import pytest
from starlette.exceptions import HTTPException

from melaflow.serving.protocol import parse_request


def encode_pixels(shape, data, **fields):
    tensor = {"name": "image", "datatype": "UINT8", "shape": shape, "data": data}
    return json.dumps({"inputs": [tensor], **fields}).encode()


@pytest.fixture
def traced_memory():
    tracemalloc.start()
    yield tracemalloc.get_traced_memory
    tracemalloc.stop()


def test_a_string_among_pixels_is_refused_in_memory_proportional_to_the_body(traced_memory):
    body = encode_pixels([1, 30, 30, 3], ["x" * 5000] + [0] * 2699)
    with pytest.raises(HTTPException, match="from 0 to 255"):
        parse_request(body, None)
    assert traced_memory()[1] < 100 * len(body)


def test_nested_pixels_are_kept_only_as_an_array():
    pixels = np.arange(36, dtype=np.uint8).reshape(2, 2, 3, 3)
    request, images = parse_request(encode_pixels(pixels.shape, pixels.tolist()), None)
    assert np.array_equal(images, pixels)
    assert request.inputs[0].data is None


def test_pixels_nested_channels_first_are_refused():
    body = encode_pixels([1, 2, 2, 3], np.zeros((1, 3, 2, 2), int).tolist())
    with pytest.raises(HTTPException, match=r"nested as \[1, 3, 2, 2\]"):
        parse_request(body, None)


def test_repeated_outputs_cannot_multiply_the_reply():
    body = encode_pixels([1, 1, 1, 3], [0] * 3, outputs=[{"name": "flagged"}] * 4)
    with pytest.raises(HTTPException, match="at most 3"):
        parse_request(body, None)
