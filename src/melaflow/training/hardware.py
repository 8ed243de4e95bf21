"""Device selection and verification, allocator tuning and mixed precision."""

import ctypes
import functools
import platform

import torch

from melaflow.errors import Refusal
from melaflow.training import cuda_support

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_CUDA_12_REMEDY = (
    f"install torch from {cuda_support.CUDA_12_INDEX_URL} (for the image, that is the build "
    "argument TORCH_INDEX_URL)"
)
_CPU_REMEDY = "gpus=0 trains on the CPU."


@functools.cache
def get_device() -> torch.device:
    """CUDA when present, else the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda")
    if platform.libc_ver()[0] == "glibc":
        # By default glibc unmaps each large tensor, so every batch repeats the same page faults.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    return torch.device("cpu")


def verify_gpu() -> None:
    """Refuse a build of torch, a driver or a GPU that can't run a CUDA kernel.

    Only a failed launch refuses. A comparison of versions would also have to model CUDA's
    minor-version, forward and PTX compatibility.
    """
    if not torch.backends.cuda.is_built():
        raise Refusal(
            f"This step was given a GPU, but torch {torch.__version__} is built without CUDA. "
            f"Install PyPI's build (for the image, omit TORCH_INDEX_URL). {_CPU_REMEDY}"
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise Refusal(_describe_driver_error(error)) from None
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        # Other errors, such as a busy or full GPU, may not recur in the step's next attempt.
        if "no kernel image" not in str(error):
            raise
        raise Refusal(_describe_unsupported_gpu()) from None


def _describe_driver_error(error: RuntimeError) -> str:
    # The rest of torch's message is advice that doesn't apply in a container.
    cause = str(error).partition(" Please ")[0].rstrip(".")
    cuda_major = int((torch.version.cuda or "0").partition(".")[0])
    version = cuda_support.MIN_DRIVER_VERSIONS.get(cuda_major)
    driver = f"NVIDIA driver {version} or later" if version else "the GPU's driver"
    alternative = f", or for an older driver {_CUDA_12_REMEDY}" if cuda_major == 13 else ""
    return (
        f"This step was given a GPU, but torch {torch.__version__} can't use one: {cause}. "
        f"Run it on a node with a GPU and {driver}{alternative}. {_CPU_REMEDY}"
    )


def _describe_unsupported_gpu() -> str:
    major, minor = torch.cuda.get_device_capability()
    is_dropped = (major, minor) < cuda_support.MIN_COMPUTE_CAPABILITIES[13]
    remedy = _CUDA_12_REMEDY if is_dropped else "install a build of torch for it"
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name()} "
        f"(compute capability {major}.{minor}), only for {', '.join(torch.cuda.get_arch_list())}. "
        f"Select another GPU with node_selector, or {remedy}. {_CPU_REMEDY}"
    )


def create_autocast() -> torch.autocast:
    """bf16 where the hardware supports it natively. Emulated bf16 is slower than float32."""
    if get_device().type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = torch.cpu._is_avx512_bf16_supported()
    # A captured CUDA graph can't use autocast's cache of cast weights.
    return torch.autocast(get_device().type, torch.bfloat16, enabled=is_native, cache_enabled=False)
