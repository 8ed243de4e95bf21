"""A training step replayed as one CUDA graph, so that Python launches no kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

_EAGER_STEPS = 2


class CudaGraphStep:
    """Wraps `step`, whose tensors must have static shapes and which must never synchronise.

    The first calls run eagerly, so that the optimiser's state and cuDNN's plans exist.
    """

    def __init__(self, step: Callable[..., None]) -> None:
        self._step = step
        self._call_count = 0
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()
        self._inputs: list[Tensor] = []

    def __call__(self, *inputs: Tensor) -> None:
        self._call_count += 1
        if self._call_count <= _EAGER_STEPS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._step(*inputs)
            torch.cuda.current_stream().wait_stream(self._stream)
            return
        if not self._inputs:
            self._inputs = [tensor.clone() for tensor in inputs]
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._step(*self._inputs)
        for static_input, tensor in zip(self._inputs, inputs, strict=True):
            static_input.copy_(tensor)
        self._graph.replay()
