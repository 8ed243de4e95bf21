"""A model on disk: JSON, safetensors and Parquet, none of which can run code."""

import json
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from melaflow.dataset.provenance import FILE as PROVENANCE
from melaflow.dataset.provenance import TrainingProvenance
from melaflow.errors import Refusal
from melaflow.methods import get_member_class
from melaflow.model.description import MemberDescription, ModelDescription
from melaflow.model.network import Blend
from melaflow.training.fold_ensemble import FoldEnsemble
from melaflow.training.member import Member, serialize_weights
from melaflow.version import compute_file_digest, get_versions

DESCRIPTION, WEIGHTS = "model.json", "weights.safetensors"
_DRIFT_REFERENCE = "drift.safetensors"
_DATA_FILES = (WEIGHTS, PROVENANCE, _DRIFT_REFERENCE)
# The packages whose code defines the architectures.
_ARCHITECTURE_PACKAGES = ("melaflow", "torch", "timm", "segmentation-models-pytorch")


def save_model(
    directory: Path, network: Blend, description: ModelDescription, provenance: TrainingProvenance
) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    (directory / WEIGHTS).write_bytes(serialize_weights(network))
    reference = safetensors.torch.save(network.drift_reference.get_tensors())
    (directory / _DRIFT_REFERENCE).write_bytes(reference)
    provenance.save(directory / PROVENANCE)
    description.versions = {name: get_versions()[name] for name in _ARCHITECTURE_PACKAGES}
    description.sha256 = {name: compute_file_digest(directory / name) for name in _DATA_FILES}
    (directory / DESCRIPTION).write_bytes(description.to_bytes())


def load_model(path: Path) -> tuple[Blend, ModelDescription]:
    directory = path / "model" if (path / "model").is_dir() else path
    if not (directory / DESCRIPTION).is_file():
        raise Refusal(f"{directory} holds no model. Give a run's directory, or `model` in it.")
    location = f"The model in {directory}"
    try:
        values = json.loads((directory / DESCRIPTION).read_bytes())
        description = ModelDescription.model_validate(values, context={"location": location})
        has_reference = _DRIFT_REFERENCE in description.sha256  # Not in release 0.1.
        for name in _DATA_FILES if has_reference else (WEIGHTS, PROVENANCE):
            if compute_file_digest(directory / name) != description.sha256[name]:
                raise ValueError(f"{name} doesn't match its checksum")
        network = _build_network(directory, description)
        if has_reference:
            tensors = safetensors.torch.load_file(directory / _DRIFT_REFERENCE)
            network.drift_reference.set_tensors(tensors)
        if missing := set(network.names) - set(description.thresholds):
            raise ValueError(f"thresholds lacks {', '.join(sorted(missing))}")
    except (OSError, ValueError, LookupError, TypeError, RuntimeError) as error:
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", 200)
        raise Refusal(f"{location} is damaged ({cause}). Copy it again from its store.") from None
    return network.eval(), description


def describe_members(members: list[Member]) -> list[MemberDescription]:
    descriptions = [MemberDescription(method=m.method, config=m.config) for m in members]
    for member, description in zip(members, descriptions, strict=True):
        if isinstance(member, FoldEnsemble):
            description.fold_configs = [fold.config for fold in member.fold_list]
    return descriptions


class _ZeroInitialization(TorchFunctionMode):
    """Skips drawing the random weights of layers whose stored weights are loaded next."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is nn.init.kaiming_uniform_:
            return nn.init.zeros_(kwargs["tensor"])
        if func is Tensor.normal_:
            return args[0].zero_()
        return func(*args, **(kwargs or {}))


def _build_member(description: MemberDescription) -> Member:
    member_class = get_member_class(description.method)
    if description.fold_configs:
        return FoldEnsemble([member_class(**config) for config in description.fold_configs])
    return member_class(**description.config)


def _build_network(directory: Path, description: ModelDescription) -> Blend:
    """The weights have passed their checksum, so a failure here lies with the installed code."""
    weights = safetensors.torch.load_file(directory / WEIGHTS)
    try:
        with _ZeroInitialization():
            network = Blend([_build_member(member) for member in description.members])
        network.load_state_dict(weights)
    except (Refusal, ValueError, LookupError, TypeError, RuntimeError, AttributeError) as error:
        cause = textwrap.shorten(str(error), 240)
        # Models of release 0.1 have their versions only in the run's parameters.json.
        parameters = directory.parent / "parameters.json"
        recorded = description.versions or (
            json.loads(parameters.read_bytes())["versions"] if parameters.is_file() else {}
        )
        raise Refusal(
            f"The model in {directory} is intact, but incompatible with the installed "
            f"{_format_versions(get_versions())} ({cause}). It was written with "
            f"{_format_versions(recorded)}: install those versions to use it."
        ) from None
    return network


def _format_versions(versions: dict[str, str]) -> str:
    listed = [f"{name} {versions[name]}" for name in _ARCHITECTURE_PACKAGES if name in versions]
    return ", ".join(listed) or "melaflow 0.1 and the versions in its run's parameters.json"
