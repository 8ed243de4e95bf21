"""Renders the templates. Every value is escaped, and a page loads no external resource."""

import base64
import hashlib

import jinja2

from melaflow.evaluation.metrics import METRICS
from melaflow.report import adaptation, formatting, tables
from melaflow.report.escaping import escape_text

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("melaflow.report"),
    autoescape=jinja2.select_autoescape(disabled_extensions=["md", "txt"], default=True),
    finalize=lambda value: escape_text(value) if isinstance(value, str) else value,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(
    adaptation=adaptation, formatting=formatting, tables=tables, METRICS=METRICS
)
_templates.filters["thousands"] = "{:,}".format
_templates.filters["sha256_base64"] = lambda text: base64.b64encode(
    hashlib.sha256(text.encode()).digest()
).decode()


def render_template(template: str, **values: object) -> str:
    return _templates.get_template(template).render(**values)
