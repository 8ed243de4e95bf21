"""Finding pretrained weights: on Hugging Face by name, or in the directory or file `weights`."""

import hashlib
import logging
import re
from pathlib import Path

import safetensors

from melaflow.errors import Refusal, suggest_nearest_name
from melaflow.store import DirectoryStore, get_local_cache_directory, open_store
from melaflow.store.outage import retry_during_outage
from melaflow.version import compute_file_digest

UNET_ENCODER = "resnet18.a1_in1k"
RESNET = "resnet50.a1_in1k"
_HUB_FILENAME = "model.safetensors"


def verify_weights(names: list[str], weights: str) -> str:
    """Refuse unknown backbones and unavailable weights. Returns a hash of the weights."""
    digest = hashlib.sha256()
    for name in names:
        if not (weights == "pretrained" and _find_cached_timm_weights(name)):
            _validate_name(name)
        if file := _fetch_weights(name, weights):
            _validate_format(file)
            if weights != "pretrained":
                from melaflow.training.backbones import create_backbone

                create_backbone(name, 224, file)  # refuses the weights of another architecture
            digest.update(compute_file_digest(file).encode())
    return digest.hexdigest()


def locate_weights(name: str, weights: str) -> Path | None:
    """The local file with a timm model's weights; None for weights=none.

    Waits during an outage of their bucket, which the check step has already reached.
    """
    return retry_during_outage(lambda: _fetch_weights(name, weights))


def _fetch_weights(name: str, weights: str) -> Path | None:
    if weights == "none":
        return None
    if weights == "pretrained":
        return _find_cached_timm_weights(name) or _download_weights(name)
    location, key = weights, f"{name}.safetensors"
    if weights.endswith(".safetensors"):
        directory, slash, key = weights.rpartition("/")
        location = directory or slash or "."
    store = open_store(location)
    if not store.exists(key):
        if location != weights:
            raise Refusal(f"{weights} doesn't exist. Correct the weights of {name}.")
        raise Refusal(f"weights={weights!r} holds no {key}. {_format_remedy(name)}")
    if not weights.startswith("s3://"):
        return Path(store.location) / key
    cache_key = f"weights/{hashlib.sha256(weights.encode()).hexdigest()[:16]}/{key}"
    cache = DirectoryStore(get_local_cache_directory())
    cache.write(cache_key, store.read(key))
    return cache.root / cache_key


def _find_cached_timm_weights(name: str) -> Path | None:
    """Most weights are in the repository timm/NAME. Finding them there avoids importing timm."""
    is_tagged_name = re.fullmatch(r"\w+\.\w+", name)
    return _find_cached_file(f"timm/{name}", _HUB_FILENAME) if is_tagged_name else None


def _find_cached_file(repository: str, filename: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    file = try_to_load_from_cache(repository, filename)
    return Path(file) if isinstance(file, str) else None


def _get_hub_source(name: str) -> tuple[str, str] | None:
    """The repository and file in timm's pretrained config. docker/Dockerfile reads the same."""
    import timm

    config = timm.get_pretrained_cfg(name)
    if config is None or not config.hf_hub_id:
        return None
    return config.hf_hub_id, config.hf_hub_filename or _HUB_FILENAME


def _download_weights(name: str) -> Path:
    """A file that is in the Hugging Face cache is used without a request."""
    from huggingface_hub import hf_hub_download

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    failure = f"The pretrained weights of {name} can't be downloaded from Hugging Face"
    source = _get_hub_source(name)
    if source is None:
        raise Refusal(f"{failure}: timm names no repository for them. {_format_remedy(name)}")
    try:
        return _find_cached_file(*source) or Path(hf_hub_download(*source))
    except Exception as error:
        raise Refusal(f"{failure} ({type(error).__name__}). {_format_remedy(name)}") from None


def _format_remedy(name: str) -> str:
    source = _get_hub_source(name)
    file = f"huggingface.co/{source[0]}'s {source[1]}" if source else "the model's state_dict"
    return (
        f"Save {file} as DIRECTORY/{name}.safetensors and set weights=DIRECTORY, "
        "or set weights=none to train from random weights."
    )


def _validate_name(name: str) -> None:
    import timm

    known = {*timm.list_models(), *timm.list_pretrained()}
    if name not in known:
        raise Refusal(f"timm has no backbone {name!r}. {suggest_nearest_name(name, known)}")


def _validate_format(file: Path) -> None:
    try:
        safetensors.safe_open(file, "numpy")
    except safetensors.SafetensorError as error:
        cause = f"{file} is truncated or not in safetensors format ({error})."
        raise Refusal(f"{cause} Replace it.") from None
