"""The command that starts the viewer."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

app = typer.Typer()


@app.command("view")
def view_results(
    results: Annotated[Path, Argument(help="The output directory of `nucensus predict`.")],
    port: Annotated[
        int | None, Option(min=0, max=65535, help="The port on 127.0.0.1. Otherwise that of the last run.")
    ] = None,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the URL.")] = False,
) -> None:
    """Inspect and correct the nuclei in a browser."""
    from nucensus.viewer.server import serve_results

    serve_results(results, port=port, open_browser=not no_browser)
