"""Package versions, and SHA-256 hashes of the code and of files."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import platform
import re
from pathlib import Path


def get_versions() -> dict[str, str]:
    """The versions of Python, melaflow and its dependencies."""
    requirements = importlib.metadata.requires("melaflow") or []
    names = [re.split(r"[^\w.-]", line)[0] for line in requirements if "extra ==" not in line]
    installed = {name: importlib.metadata.version(name) for name in ["melaflow", *names]}
    return {"python": platform.python_version(), **installed}


@functools.cache
def compute_code_digest() -> str:
    """Changes with any file of the library or the components, and with any package version."""
    digest = hashlib.sha256(repr(sorted(get_versions().items())).encode())
    # In a checkout, the components lie outside the library's directory.
    for package in ("melaflow", "melaflow.components"):
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin
        directory = Path(spec.origin).parent
        for file in sorted(directory.rglob("*")):
            if file.is_file() and "__pycache__" not in file.parts and file.name[0] != ".":
                digest.update(file.relative_to(directory).as_posix().encode())
                digest.update(compute_file_digest(file).encode())
    return digest.hexdigest()


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
