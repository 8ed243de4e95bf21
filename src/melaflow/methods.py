"""The registry of methods, from which the run form, the plan, the DAG and model loading derive."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from melaflow.specs import MethodSpec

if TYPE_CHECKING:
    from melaflow.training.member import Member

# One line for each method, in the order of a blend's members.
_SPECS: list[MethodSpec] = [
    resolve_name("melaflow.iaoedtt.spec:SPEC"),
    resolve_name("melaflow.covd.spec:SPEC"),
]
METHODS = {method.name: method for method in _SPECS}
METHOD_STEPS = {step.name: step for method in _SPECS for step in method.steps}


def get_member_class(method: str) -> type["Member"]:
    if method not in METHODS:
        raise ValueError(f"unknown method {method!r}")
    return resolve_name(METHODS[method].member)


def get_method_index(method: str) -> int:
    """The index of the method's members in a blend."""
    return list(METHODS).index(method)
