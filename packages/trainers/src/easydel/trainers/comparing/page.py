"""A comparison, as one HTML file that runs no script and loads nothing."""

from importlib.resources import files
from typing import Any

import jinja2

from easydel.infra.etils.terminal import printable

from . import charts
from .comparison import Comparison

MARK = '<meta name="generator" content="easydel compare">'


def page(comparison: Comparison) -> str:
    options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "keep_trailing_newline": True}
    environment = jinja2.Environment(autoescape=True, finalize=_inert, undefined=jinja2.StrictUndefined, **options)
    template = environment.from_string(files(__package__).joinpath("page.html.jinja").read_text("utf-8"))
    curves = charts.charts([side.curves for side in comparison.sides])
    return template.render(vars(comparison), charts=curves, frame=charts)


def _inert(value: object) -> object:
    """Escaping leaves control characters, and those that reorder a line, as they are."""
    return printable(value.replace("\r\n", "\n")) if type(value) is str else value
