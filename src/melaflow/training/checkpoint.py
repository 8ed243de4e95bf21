"""Checkpoints of the network and the optimiser between epochs, in the cache store."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from melaflow import events
from melaflow.store import StoreUnavailable, open_cache_store
from melaflow.store.outage import retry_during_outage
from melaflow.version import compute_code_digest


class Checkpoint:
    """Keyed by a hash of the code and of all training inputs, so it never resumes another run."""

    def __init__(
        self, network: nn.Module, optimizer: torch.optim.Optimizer, inputs: Iterable[str | Tensor]
    ) -> None:
        self._network, self._optimizer = network, optimizer
        digest = hashlib.sha256(compute_code_digest().encode())
        trainable = repr([parameter.requires_grad for parameter in network.parameters()])
        for item in (*inputs, trainable, *network.state_dict().values()):
            digest.update(item.encode() if isinstance(item, str) else item.cpu().numpy().tobytes())
        self._store, self._key = open_cache_store(), f"checkpoints/{digest.hexdigest()}.safetensors"

    def save(self, losses: list[float]) -> None:
        """During an outage of the store, the previous checkpoint stays and training continues."""
        state = {f"network/{name}": value for name, value in self._network.state_dict().items()}
        for name, parameter in self._network.named_parameters():
            for kind, value in self._optimizer.state.get(parameter, {}).items():
                state[f"{kind}/{name}"] = value
        state["losses"] = torch.tensor(losses, dtype=torch.float64)
        content = safetensors.torch.save({k: v.contiguous() for k, v in state.items()})
        try:
            self._store.write(self._key, content)
        except StoreUnavailable as error:
            events.emit_note(f"Skipped the checkpoint of epoch {len(losses)}. {error}")

    def restore(self) -> list[float]:
        """Load the checkpoint and return its epochs' losses, or [] if it is absent or corrupt."""
        try:
            # An outage doesn't count as absence: the first save would overwrite the checkpoint.
            state = safetensors.torch.load(retry_during_outage(lambda: self._store.read(self._key)))
        except (KeyError, SafetensorError):
            return []
        names = self._network.state_dict()
        self._network.load_state_dict({name: state[f"network/{name}"] for name in names})
        for name, parameter in self._network.named_parameters():
            if f"step/{name}" in state:
                # The fused optimiser needs its moments laid out like the parameter.
                self._optimizer.state[parameter] = {
                    kind: torch.empty_like(parameter).copy_(state[f"{kind}/{name}"])
                    for kind in ("exp_avg", "exp_avg_sq")
                } | {"step": state[f"step/{name}"].to(parameter.device, copy=True)}
        return state["losses"].tolist()

    def delete(self) -> None:
        """During an outage of the store, the checkpoint stays until it is pruned."""
        with suppress(StoreUnavailable):
            self._store.delete(self._key)
