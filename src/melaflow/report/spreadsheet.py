"""Makes users' text safe for a CSV file that is opened in a spreadsheet or printed."""

from typing import TYPE_CHECKING

from melaflow.report.escaping import escape_line

if TYPE_CHECKING:
    import pandas as pd


def escape_formula(value: str) -> str:
    """`value` with control characters escaped, and behind an apostrophe if it is a formula."""
    is_formula = value.lstrip().startswith(("=", "+", "-", "@"))
    return "'" * is_formula + escape_line(value)


def format_csv(table: "pd.DataFrame") -> str:
    escaped = table.map(lambda cell: escape_formula(cell) if isinstance(cell, str) else cell)
    return escaped.to_csv(index=False, lineterminator="\n")
