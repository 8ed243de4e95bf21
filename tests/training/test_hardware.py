"""The refusals of an unusable GPU, with mocks of torch's CUDA calls and torch's error messages."""

from unittest.mock import Mock

import pytest
import torch

from melaflow import Refusal
from melaflow.training.hardware import verify_gpu

NO_KERNEL_ERROR = torch.AcceleratorError(
    "CUDA error: no kernel image is available for execution on the device"
)


@pytest.fixture
def cuda(monkeypatch):
    """A CUDA 13 build and a V100. `cuda.init` and `cuda.launch` succeed by default."""
    mock = Mock()
    mock.get_device_name.return_value = "Tesla V100"
    mock.get_device_capability.return_value = (7, 0)
    mock.get_arch_list.return_value = ["sm_75", "sm_120"]
    for name in ("init", "get_device_name", "get_device_capability", "get_arch_list"):
        monkeypatch.setattr(torch.cuda, name, getattr(mock, name))
    monkeypatch.setattr(torch, "ones", mock.launch)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    return mock


def test_a_gpu_that_runs_a_kernel_is_accepted_whatever_its_capability(cuda):
    verify_gpu()
    cuda.launch.assert_called_once_with(1, device="cuda")


def test_an_old_gpu_is_named_with_the_build_that_supports_it(cuda):
    cuda.launch.side_effect = NO_KERNEL_ERROR
    with pytest.raises(Refusal, match=r"Tesla V100 \(compute capability 7\.0\).*sm_75.*whl/cu126"):
        verify_gpu()


def test_an_older_build_is_not_suggested_for_a_new_gpu(cuda):
    cuda.launch.side_effect = NO_KERNEL_ERROR
    cuda.get_device_capability.return_value = (13, 0)
    with pytest.raises(Refusal, match=r"capability 13\.0") as caught:
        verify_gpu()
    assert "cu126" not in str(caught.value)


@pytest.mark.parametrize(("cuda_version", "expected"), [("13.2", "580.*cu126"), ("12.6", "525")])
def test_an_old_driver_is_named_with_the_required_version(
    cuda, monkeypatch, cuda_version, expected
):
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    cuda.init.side_effect = RuntimeError(
        "The NVIDIA driver on your system is too old (found version 11040). Please update"
    )
    with pytest.raises(Refusal, match=rf"too old \(found version 11040\)\. Run.*driver {expected}"):
        verify_gpu()


def test_a_build_without_cuda_is_refused(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    with pytest.raises(Refusal, match=r"built without CUDA.*TORCH_INDEX_URL"):
        verify_gpu()


def test_a_busy_gpu_is_not_reported_as_unsupported(cuda):
    cuda.launch.side_effect = torch.AcceleratorError("CUDA-capable device(s) is/are busy")
    with pytest.raises(torch.AcceleratorError):
        verify_gpu()


def test_the_host_is_refused_exactly_if_it_has_no_gpu():
    if torch.cuda.is_available():
        verify_gpu()
    else:
        with pytest.raises(Refusal, match=r"given a GPU.*gpus=0"):
            verify_gpu()
