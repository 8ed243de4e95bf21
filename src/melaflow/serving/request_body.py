"""Reads a request's body within the limits on its size and time."""

import asyncio

from starlette.exceptions import HTTPException
from starlette.requests import Request

MAX_BODY_BYTES = 32 * 2**20
BODY_TIMEOUT_SECONDS = 60


async def read_body(request: Request) -> bytes:
    """Starlette's own size limit replies in plain text, which the protocol's clients can't read."""
    if (encoding := request.headers.get("Content-Encoding", "identity")) != "identity":
        raise HTTPException(415, f"Content-Encoding is {encoding}. Send the body uncompressed.")
    _check_size(int(request.headers.get("Content-Length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                _check_size(len(body))
    except TimeoutError:
        raise HTTPException(408, f"The body took over {BODY_TIMEOUT_SECONDS} seconds.") from None
    return bytes(body)


def _check_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        message = f"The body is over {MAX_BODY_BYTES // 2**20} MiB. Send fewer or smaller images."
        raise HTTPException(413, message)
