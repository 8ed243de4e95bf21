"""Timing calls and printing comparisons."""

import statistics
import time
from collections.abc import Callable

import torch


def measure_median_seconds(
    *calls: Callable[[], object], repeats: int = 5, warm_up: bool = True
) -> list[float]:
    """Each call's median time. The calls are interleaved, so drift affects them equally."""
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(repeats + warm_up):
        for call, samples in zip(calls, seconds, strict=True):
            started = time.perf_counter()
            call()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            samples.append(time.perf_counter() - started)
    return [statistics.median(samples[-repeats:]) for samples in seconds]


def print_comparison(title: str, melaflow_seconds: float, peer_seconds: float) -> None:
    times = f"melaflow {melaflow_seconds:.4g} s, peer {peer_seconds:.4g} s"
    print(f"{title}: {times}, {peer_seconds / melaflow_seconds:.2f}x", flush=True)
