"""What a method declares about itself.

A spec must import without torch, so it names its member class and its functions as "module:name".
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from melaflow.settings import StepSettings


class ResourceRequirements(NamedTuple):
    """A pod's requests, memory limit and retry count. docs/cluster.md has the measured peaks."""

    cores: int
    memory_gib: int
    memory_limit_gib: int
    retries: int = 0


@dataclass(frozen=True, kw_only=True)
class StepSpec:
    """One task of the pipeline, which is cached on its own."""

    name: str
    """Unique among all the tasks of the pipeline."""
    title: str
    function: str
    """Called as `function(*inputs, settings, output_directory)`."""
    inputs: tuple[Literal["train", "mask_source", "previous", "variant"], ...]
    """The directories of two partitions and of the previous step's output, or the variant."""
    settings: type[StepSettings]
    """A subclass of its own. Its fields join the run form, and are part of the cache key."""
    resources: ResourceRequirements
    uses_gpu: bool = True
    pretrained: str = ""
    """The timm model whose weights it loads, or "{variant}". Their digest is in the cache key."""

    @property
    def job_key(self) -> str:
        """The key of its job in a loop item, which KFP requires to be an identifier."""
        return f"{self.name.replace('-', '_')}_job"


@dataclass(frozen=True, kw_only=True)
class MethodSpec:
    """The steps run in order, once for each variant, and the last one saves a `member`."""

    name: str
    member: str
    steps: tuple[StepSpec, ...]
    variant_settings: type[StepSettings] | None = None
    """The settings that `list_variants` reads. They are in no step's cache key."""
    list_variants: Callable[[Any], list[str]] = lambda settings: [""]
    validate_variant: Callable[[Any, str], None] = lambda settings, variant: None
    """Raises Refusal in the check step. Like `list_variants`, it receives the whole run form."""
