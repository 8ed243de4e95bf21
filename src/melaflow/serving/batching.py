"""Joins the requests that arrive while a batch is scored into the next batch."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pandas as pd

_BATCH_IMAGE_COUNT = 32


class RequestBatcher:
    """No request waits for others to arrive, so an idle server adds no latency."""

    def __init__(self, predict: Callable[[list[Any]], pd.DataFrame]) -> None:
        self._predict = predict
        # One thread, since each that runs torch keeps its own OpenMP pool, kernels and heap.
        self._executor = ThreadPoolExecutor(1)
        self._queue: asyncio.Queue[tuple[list[Any], asyncio.Future[pd.DataFrame]]] = asyncio.Queue()

    async def score_images(self, images: list[Any]) -> pd.DataFrame:
        future = asyncio.get_running_loop().create_future()
        self._queue.put_nowait((images, future))
        # Shielded, so that a cancelled request leaves the future for `process_queue` to complete.
        return await asyncio.shield(future)

    async def process_queue(self) -> None:
        """Runs until it is cancelled."""
        while True:
            requests = [await self._queue.get()]
            batch = list(requests[0][0])
            while len(batch) < _BATCH_IMAGE_COUNT and not self._queue.empty():
                requests.append(self._queue.get_nowait())
                batch += requests[-1][0]
            try:
                scores = await asyncio.wrap_future(self._executor.submit(self._predict, batch))
            except Exception as error:
                for _, future in requests:
                    future.set_exception(error)
                continue
            for images, future in requests:
                future.set_result(scores[: len(images)])
                scores = scores[len(images) :]
