"""The argument parsing that all commands share."""

import copy
from typing import Any

from typer import TyperException
from typer.core import TyperCommand, TyperOption

from melaflow.report.escaping import escape_text


class StrictCommand(TyperCommand):
    """Rejects a single-valued option with conflicting values, of which typer keeps the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            for name, values in self._collect_values(ctx, args).items():
                # The values stay out of the message, since --token is a secret.
                if len(set(values)) > 1:
                    ctx.fail(
                        f"{name} takes one value, but was given more than once with different "
                        "values. Give it once."
                    )
            return super().parse_args(ctx, args)
        except TyperException as error:  # it may quote file names from a shell pattern
            error.message = escape_text(error.message)
            raise

    def _collect_values(self, ctx: Any, args: list[str]) -> dict[str, list[str]]:
        """All values in `args` for each single-valued option, and for each setting of -p."""
        options = [
            parameter
            for parameter in self.params
            if isinstance(parameter, TyperOption) and not (parameter.multiple or parameter.is_flag)
        ]
        parser = self.make_parser(ctx)
        for option in options:
            repeatable = copy.copy(option)
            repeatable.multiple = True
            repeatable.add_to_parser(parser, ctx)
        parsed, _, _ = parser.parse_args(list(args))
        values = {option.opts[0]: parsed.get(str(option.name)) or [] for option in options}
        for override in parsed.get("overrides") or []:
            setting, _, value = override.partition("=")
            values.setdefault(f"-p {setting.strip()}", []).append(value.strip())
        return values
