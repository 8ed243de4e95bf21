"""Adapts the run form, whose defaults are a cluster's, to this machine."""

import ctypes
import os
from typing import Any

from melaflow import DEFAULT_STORE, events
from melaflow.errors import Refusal
from melaflow.form import AdaptationSettings, Settings
from melaflow.pipelines.presets import resolve_settings


def resolve_local_settings(
    preset: str | None, settings_class: type[Settings], values: dict[str, Any]
) -> Settings:
    """Like `resolve_settings`, with this machine's defaults for `store`, `gpus` and the preset."""
    options = dict(values)
    settings = resolve_settings(preset, None, settings_class, **options)
    if "data" not in settings.model_fields_set or not settings.data:
        raise Refusal("Give the labelled images with --data: a directory, a zip or an s3:// URI.")
    if "gpus" not in settings.model_fields_set:
        options["gpus"] = "1" if _has_gpu() else "0"
    if "store" not in settings.model_fields_set:
        options["store"] = DEFAULT_STORE
    has_presets = not isinstance(settings, AdaptationSettings)
    if has_presets and preset is None and options.get("gpus", settings.gpus) == "0":
        events.emit_note("No GPU: using the quick preset. --preset full trains the best model.")
        preset = "quick"
    return resolve_settings(preset, None, settings_class, **options)


def make_paths_absolute(settings: Settings) -> Settings:
    """A run records its paths, which must not depend on the working directory."""

    def make_absolute(path: str) -> str:
        if not path or "://" in path:
            return path
        # Symbolic links stay unresolved, since a source is named after the path as given.
        return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111

    paths: dict[str, Any] = {
        name: [make_absolute(path) for path in getattr(settings, name)]
        for name in ("data", "masks", "external_data")
    }
    paths |= {name: make_absolute(getattr(settings, name)) for name in ("store", "corrections")}
    if settings.weights not in ("pretrained", "none"):
        paths["weights"] = make_absolute(settings.weights)
    files = settings.get_weight_files()
    paths["backbone_weights"] = [f"{name}={make_absolute(file)}" for name, file in files.items()]
    return settings.model_copy(update=paths)


def _has_gpu() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False  # No driver. This avoids importing torch, which takes seconds.
    import torch

    return torch.cuda.is_available()
