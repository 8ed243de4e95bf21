"""The contract between a method and the blend, and its form on disk.

A method trains a `Member` and calls `save`. A subclass must:

- set `method` to the name in its MethodSpec;
- pass its constructor's arguments, all JSON values, by name to `super().__init__`, so that the
  constructor and the state_dict rebuild it offline;
- have at least one parameter, and implement `compute_output` with operations that export to ONNX.

Everything else has a default. The blend calibrates, thresholds, evaluates and exports the member.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypedDict

import safetensors.torch
import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    import pandas as pd

    from melaflow.training.classifier import Classifier

type Config = dict[str, Any]
"""A module's constructor arguments. Only that constructor reads them."""
type History = dict[str, dict[str, Any]]
"""Sections for the report, each by model name, such as {"curves": {NAME: {"loss": [...]}}}."""


class ModuleDescription(TypedDict):
    method: str
    config: Config
    history: History


@dataclass(frozen=True)
class MemberOutput:
    logits: dict[str, Tensor]
    """(N,) melanoma log odds for each of the member's `names`, in that order."""
    mask_logits: Tensor | None = None
    """(N, S, S) log odds that a pixel is lesion."""


class StorableModule(nn.Module):
    """A module that is saved as JSON and safetensors, without pickle."""

    method: str = ""

    def __init__(self, **config: Any) -> None:
        super().__init__()
        self.config: Config = config

    def save(self, directory: Path, history: History | None = None) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        content = ModuleDescription(method=self.method, config=self.config, history=history or {})
        (directory / "module.json").write_text(json.dumps(content, allow_nan=False))
        (directory / "weights.safetensors").write_bytes(serialize_weights(self))

    @classmethod
    def load(cls, directory: Path) -> tuple[Self, History]:
        """The module in eval mode, and the history that was saved with it."""
        description = read_description(directory)
        module = cls(**description["config"])
        module.load_state_dict(safetensors.torch.load_file(directory / "weights.safetensors"))
        return module.eval(), description["history"]


class Member(StorableModule):
    """Maps (N, S, S, 3) uint8 pixels to (N,) probabilities of melanoma."""

    names: tuple[str, ...] = ()
    """Its models, by default only `method`. The last is the one that the blend weights."""
    area: int = 224**2
    """The largest pixel count that one of its networks receives per image. Sets the batch size."""
    variant: str = ""
    """Distinguishes several members of one method."""
    has_pseudo_masks: bool = False
    """Whether its masks were learnt from pseudo-masks, and so have no Dice score."""

    def __init_subclass__(cls) -> None:
        cls.names = cls.names or (cls.method,)

    def compute_output(self, pixels: Tensor) -> MemberOutput:
        raise NotImplementedError

    def extract_early_features(self, pixels: Tensor) -> Tensor:
        """(N, c) features for out-of-distribution detection. By default, the mean colour."""
        return pixels.float().mean((1, 2)) / 255

    def compute_heat_maps(self, pixels: Tensor) -> Tensor:
        """(N, 1, S, S) non-negative saliency over the whole frame. By default, zeros."""
        return torch.zeros_like(pixels[:, None, :, :, 0], dtype=torch.float32)

    def compute_gabor_responses(self, pixels: Tensor) -> Tensor | None:
        """(N, s, s) Gabor energy, or None for a member without a Gabor bank."""
        return None

    def list_tunable_classifiers(self) -> list["Classifier"]:
        """Those that `adapt` may fine-tune on whole frames, since nothing is stacked on them."""
        return []

    def list_stacked_members(self) -> list["StackedMember"]:
        """Those whose stackers `adapt` refits. A member has these or tunable classifiers."""
        return []

    def forward(self, pixels: Tensor) -> Tensor:
        return self.compute_output(pixels).logits[self.names[-1]].sigmoid()


class StackedMember(Member):
    """A member whose logits come from small models on the outputs of its networks."""

    def extract_stacker_inputs(self, pixels: Tensor) -> Sequence[Tensor]:
        """Those outputs, each with a row for each image."""
        raise NotImplementedError

    def compute_stacked_logits(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        raise NotImplementedError

    def refit_stackers(self, inputs: Sequence[Tensor], table: "pd.DataFrame", seed: int) -> None:
        """Fit to the `label` and `group` of `table`, such that fits' weights can be averaged."""
        raise NotImplementedError

    def list_stacked_members(self) -> list["StackedMember"]:
        return [self]


def read_description(directory: Path) -> ModuleDescription:
    return json.loads((directory / "module.json").read_text())


def serialize_weights(module: nn.Module) -> bytes:
    state = {name: value.contiguous() for name, value in module.state_dict().items()}
    return safetensors.torch.save(state)
