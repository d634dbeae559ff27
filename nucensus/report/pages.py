"""The rendering of HTML pages that need no network or server."""

from functools import cache
from importlib.resources import files
from typing import Any

import jinja2

PAGE_ASSETS = ("theme.css", "report.css", "page.js")
CHART_ASSETS = ("plotly.js", "charts.js")
PANEL_ASSETS = ("leaflet.css", "leaflet.js", "scene.js", "panels.js")


@cache
def read_asset(name: str) -> str:
    """Return a script or stylesheet of ours, or of the installed Plotly or Leaflet package."""
    if name == "plotly.js":
        resource = files("plotly") / "package_data" / "plotly.min.js"
    elif name.startswith("leaflet."):
        resource = files("xstatic.pkg.leaflet") / "data" / name
    else:
        resource = files("nucensus.report") / "static" / name
    return resource.read_text(encoding="utf-8")


@cache
def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("nucensus.report"), autoescape=True, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters["lookup"] = lambda key, titles: titles.get(key, key)
    environment.globals["read_asset"] = read_asset
    return environment


def render_page(template_name: str, assets: tuple[str, ...], *, inline: bool = False, **context: Any) -> str:
    """Return a page that loads ``assets`` from ``assets/`` beside it or, with ``inline``, contains them."""
    template = _create_environment().get_template(template_name)
    return template.render(context, assets=(*PAGE_ASSETS, *assets), inline=inline)
