"""Converts a model's network to ONNX."""

import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from melaflow.model.description import ModelDescription
from melaflow.model.network import FINAL, Blend


class _FinalOutputs(nn.Module):
    def __init__(self, network: Blend) -> None:
        super().__init__()
        self.network, self.skipped = network, network.list_unweighted_members()

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.network.run_members(pixels, self.skipped)
        probabilities = self.network.compute_probabilities(outputs.logits)
        statistics = self.network.extract_statistics(pixels)
        return probabilities[:, -1], self.network.detect_out_of_distribution(*statistics)


def write_onnx(network: Blend, description: ModelDescription, file: Path) -> None:
    size = description.image_size
    for library in ("torch.onnx", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _FinalOutputs(network).eval(),
            (torch.zeros(3, size, size, 3, dtype=torch.uint8),),
            input_names=["pixels"],
            output_names=["probability", "unfamiliar"],
            dynamic_shapes=({0: "batch"},),
            opset_version=20,
            verbose=False,
        )
    assert program is not None
    # The exporter records each node's stack trace, with the paths of the exporting machine.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.model.graph.metadata_props.clear()
    program.model.metadata_props["threshold"] = repr(description.thresholds[FINAL])
    program.save(file, external_data=False)
