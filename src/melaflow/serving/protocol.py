"""Inference requests and responses, as JSON or with the protocol's binary tensor extension."""

import base64
import math
from typing import Any, Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field, PositiveInt, ValidationError
from starlette.exceptions import HTTPException

MODEL_NAME = "melaflow"
MAX_IMAGE_COUNT = 64
OUTPUT_TYPES = {"probability": "FP64", "flagged": "BOOL", "unfamiliar": "BOOL"}
_LENGTH_BYTES = 4


class _Input(BaseModel):
    name: Literal["image"]
    datatype: Literal["BYTES", "UINT8"]
    shape: list[PositiveInt] = Field(min_length=1, max_length=4)
    data: list[Any] | None = None


class _Output(BaseModel):
    name: Literal["probability", "flagged", "unfamiliar"]


class InferenceRequest(BaseModel):
    id: str | None = None
    inputs: list[_Input] = Field(min_length=1, max_length=1)
    outputs: list[_Output] | None = Field(None, max_length=len(OUTPUT_TYPES))


def parse_request(body: bytes, json_length: str | None) -> tuple[InferenceRequest, list[Any]]:
    """The request and its images. `json_length` is the Inference-Header-Content-Length header."""
    try:
        end = len(body) if json_length is None else int(json_length)
        request = InferenceRequest.model_validate_json(body[:end])
        (tensor,) = request.inputs
        if tensor.shape[0] > MAX_IMAGE_COUNT:
            raise ValueError(f"shape has {tensor.shape[0]} images, of at most {MAX_IMAGE_COUNT}")
        read_images = _read_files if tensor.datatype == "BYTES" else _read_arrays
        images = read_images(tensor, body[end:])
        tensor.data = None  # As a list, pixels take eight times their size while they wait.
        return request, images
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc'])) or 'body'}: {e['msg']}" for e in error.errors())
        raise HTTPException(400, f"Invalid request. {next(problems)}.") from None
    except (ValueError, TypeError) as error:
        raise HTTPException(400, f"Invalid request: {error}.") from None


def _read_files(tensor: _Input, binary: bytes) -> list[Any]:
    """In JSON each file is base64 text. In binary data it follows its little-endian length."""
    if tensor.shape[1:] not in ([], [1]):
        raise ValueError("BYTES needs the shape [N]")
    if tensor.data is not None:
        files = _decode_base64(_flatten_data(tensor.data, tensor.shape))
    else:
        files, offset = [], 0
        while offset < len(binary) and len(files) <= tensor.shape[0]:
            start = offset + _LENGTH_BYTES
            offset = start + int.from_bytes(binary[offset:start], "little")
            if offset > len(binary):
                raise ValueError("the binary data is truncated")
            files.append(binary[start:offset])
    if len(files) != tensor.shape[0]:
        raise ValueError(f"the number of files is not {tensor.shape[0]}, as in shape")
    return files


def _read_arrays(tensor: _Input, binary: bytes) -> list[Any]:
    if tensor.shape[3:] != [3]:
        raise ValueError("UINT8 needs the shape [N, height, width, 3]")
    if tensor.data is not None:
        values = _flatten_data(tensor.data, tensor.shape)
        try:
            binary = bytes(values)
        except (ValueError, TypeError):
            raise ValueError("UINT8 needs integers from 0 to 255") from None
    if len(binary) != math.prod(tensor.shape):
        raise ValueError(f"there are {len(binary)} values for the shape {tensor.shape}")
    return list(np.frombuffer(binary, np.uint8).reshape(tensor.shape))


def _flatten_data(data: list[Any], shape: list[int]) -> list[Any]:
    """Nested `data` must match `shape`, or channels-first pixels would be scored as scrambled."""
    if not data or not isinstance(data[0], list):
        return data
    # An inferred dtype would pad every element to the length of the longest string.
    array = np.array(data, object)
    if list(array.shape) not in (shape, [*shape, 1]):
        raise ValueError(f"data is nested as {list(array.shape)}, and shape is {shape}")
    return array.ravel().tolist()


def _decode_base64(texts: list[Any]) -> list[bytes]:
    try:
        return [base64.b64decode(text, validate=True) for text in texts]
    except (ValueError, TypeError):
        raise ValueError(
            "BYTES in JSON needs each file as base64 text, without line breaks or a data: prefix"
        ) from None


def build_response(request: InferenceRequest, scores: pd.DataFrame) -> dict[str, Any]:
    """`scores` has the request's rows of `Model.predict`. An unreadable image fails the request."""
    for index, error in enumerate(scores["error"].fillna("")):
        if error:
            raise HTTPException(400, f"Image {index} can't be scored: {error}.")
    run, threshold = scores["run"].iloc[0], float(scores["threshold"].iloc[0])
    names = [output.name for output in request.outputs] if request.outputs else OUTPUT_TYPES
    return {
        "model_name": MODEL_NAME,
        "model_version": run,
        "id": request.id or "",
        "parameters": {"run": run, "threshold": threshold},
        "outputs": [
            {
                "name": name,
                "datatype": OUTPUT_TYPES[name],
                "shape": [len(scores)],
                "data": scores[name].tolist(),
            }
            for name in names
        ],
    }


def build_metadata(run: str) -> dict[str, Any]:
    return {
        "name": MODEL_NAME,
        "versions": [run],
        "platform": "pytorch",
        "inputs": [{"name": "image", "datatype": "BYTES", "shape": [-1]}],
        "outputs": [
            {"name": name, "datatype": datatype, "shape": [-1]}
            for name, datatype in OUTPUT_TYPES.items()
        ],
    }
