"""Covariance discriminant loss, for this pipeline or your own training loop."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from melaflow.covd.embedding import embedding_loss
    from melaflow.covd.losses import contrastive_loss, covd_distance, triplet_loss
    from melaflow.covd.mining import Mined, mine

__all__ = ["Mined", "contrastive_loss", "covd_distance", "embedding_loss", "mine", "triplet_loss"]
_MODULES = {"embedding_loss": "embedding", "mine": "mining", "Mined": "mining"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the method's settings and spec load without torch."""
    if name not in __all__:
        raise AttributeError(name)
    module = _MODULES.get(name, "losses")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
