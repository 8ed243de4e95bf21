"""Turns functions into KFP components, with inputs derived from the settings and the methods."""

import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from kfp import dsl
from pydantic.fields import FieldInfo


def component(function: Callable[..., Any], name: str = "") -> Any:
    """A component that imports `function` from the installed package. `name` names its tasks."""
    if not hasattr(dsl, "component"):  # In a running step, kfp loads without its compiler.
        return function
    result = dsl.component(
        function,
        base_image="melaflow",  # The pipeline sets the real image.
        install_kfp_package=False,
        # A preview would copy rows about patients into KFP's UI.
        artifact_previews=False,
    )
    spec = result.component_spec
    spec.name = name or spec.name
    # Replaces KFP's copy of the source, which lacks the module's imports and the decorators.
    source = f"from {function.__module__} import {function.__name__}\n"
    spec.implementation.container.command[-1] = source
    return result


def declare_inputs(
    fields: Mapping[str, FieldInfo], defaults: Mapping[str, Any] | None = None, **artifacts: Any
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that declares `fields` and optional `artifacts` for `*args` or `**kwargs`."""

    def update_signature(function: Callable[..., Any]) -> Callable[..., Any]:
        signature, keyword = inspect.signature(function), Parameter.KEYWORD_ONLY
        inputs = [
            parameter.replace(kind=keyword)
            for parameter in signature.parameters.values()
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        ]
        for name, annotation in artifacts.items():
            inputs.append(Parameter(name, keyword, default=None, annotation=annotation))
        lines = [inspect.getdoc(function) or "", "", "Args:"]
        for name, field in fields.items():
            default = defaults[name] if defaults else Parameter.empty
            # KFP supports only the plain types; the check step validates the rest.
            inputs.append(Parameter(name, keyword, default=default, annotation=type(field.default)))
            lines.append(f"    {name}: {field.description}")
        function.__signature__ = signature.replace(parameters=inputs)  # type: ignore[attr-defined]
        function.__annotations__ |= artifacts
        function.__doc__ = "\n".join(lines) if fields else function.__doc__
        return function

    return update_signature
