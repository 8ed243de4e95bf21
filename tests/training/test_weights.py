"""The Hugging Face repository of a model's weights. No test here sends a request."""

import re
import sys
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import pytest

from melaflow import Refusal
from melaflow.training import weights

DOCKERFILE = Path(__file__).resolve().parents[2] / "docker/Dockerfile"
REPOSITORIES = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet18.a1_in1k": "timm/resnet18.a1_in1k",
    "rdnet_tiny.nv_in1k": "naver-ai/rdnet_tiny.nv_in1k",
    "vit_base_patch16_clip_quickgelu_224.openai": "timm/vit_base_patch16_clip_224.openai",
}


@pytest.fixture(autouse=True)
def download(tmp_path, monkeypatch):
    """A mock of hf_hub_download. The cache is the empty `tmp_path`."""
    mock = Mock(return_value="downloaded")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    return mock


def write_cached_file(cache_directory, repository):
    root, revision = cache_directory / f"models--{repository.replace('/', '--')}", "0" * 40
    file = root / "snapshots" / revision / "model.safetensors"
    for path, content in ((root / "refs/main", revision), (file, "content")):
        path.parent.mkdir(parents=True)
        path.write_text(content)
    return file


@pytest.mark.parametrize(("name", "repository"), REPOSITORIES.items())
def test_weights_are_downloaded_from_timms_repository_unless_cached(
    download, tmp_path, name, repository
):
    assert weights.locate_weights(name, "pretrained") == Path("downloaded")
    file = write_cached_file(tmp_path, repository)
    assert weights.locate_weights(name, "pretrained") == file
    download.assert_called_once_with(repository, "model.safetensors")


def test_cached_weights_in_timms_own_repository_are_found_without_timm(tmp_path, monkeypatch):
    file = write_cached_file(tmp_path, f"timm/{weights.RESNET}")
    monkeypatch.setitem(sys.modules, "timm", None)
    assert weights.locate_weights(weights.RESNET, "pretrained") == file


def test_the_remedy_names_the_models_repository(download):
    download.side_effect = ConnectionError
    with pytest.raises(Refusal, match=r"huggingface\.co/naver-ai/rdnet_tiny\.nv_in1k's model\."):
        weights.verify_weights(["rdnet_tiny.nv_in1k"], "pretrained")


def test_a_model_without_a_repository_is_refused():
    with pytest.raises(Refusal, match=r"names no repository.*DIRECTORY/gcvit_tiny\.in1k"):
        weights.verify_weights(["gcvit_tiny.in1k"], "pretrained")


def test_the_image_downloads_from_the_same_repositories(download, monkeypatch):
    (script,) = re.findall(r'python3 -c "(.*)" \$WEIGHTS', DOCKERFILE.read_text())
    monkeypatch.setattr(sys, "argv", ["-c", *REPOSITORIES])
    exec(script, {})
    expected = [(repository, "model.safetensors") for repository in REPOSITORIES.values()]
    assert [call.args for call in download.call_args_list] == expected
