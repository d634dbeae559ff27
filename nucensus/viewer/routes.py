"""The viewer's HTTP endpoints. ``AccessControl`` guards all of them."""

import json
import mimetypes
import os
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Body, Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from PIL import Image
from pydantic_core import to_json
from xstatic.pkg import leaflet

from nucensus.errors import InputError, format_error
from nucensus.results.corrections import update_edits
from nucensus.viewer import overlays, page_data
from nucensus.viewer.catalog import Catalog, UnknownResultError
from nucensus.viewer.corrected_nuclei import CorrectedNuclei
from nucensus.viewer.editing import Coordinate, EditRequest, Selection, build_edits
from nucensus.viewer.image_tiles import encode_image
from nucensus.viewer.opened_result import OpenedResult

MAX_BOX_SIZE_UM = 2500
_PROGRESS_INTERVAL = 0.3
_STATIC_DIRECTORY = Path(__file__).with_name("static")

router = APIRouter()

Index = Annotated[int, Query(ge=0, le=2**30)]
HiddenClasses = Annotated[list[Annotated[int, Query(ge=0, le=2**15)]], Query(default_factory=list)]


def _get_catalog(request: Request) -> Catalog:
    return request.app.state.catalog


CatalogParameter = Annotated[Catalog, Depends(_get_catalog)]


def _get_result(catalog: CatalogParameter, name: str, patch: Index = 0) -> OpenedResult:
    return catalog.open_result(name, patch).future.result()


Result = Annotated[OpenedResult, Depends(_get_result)]


def _encode_json(content: Any, status_code: int = 200) -> Response:
    # Unlike FastAPI's encoder, json accepts the surrogates of a file name that is not UTF-8.
    return Response(json.dumps(content), status_code, media_type="application/json")


def _encode_image(image: Image.Image, headers: dict[str, str] | None = None) -> Response:
    content, media_type = encode_image(image)
    return Response(content, headers=headers, media_type=media_type)


@router.get("/")
def get_list_page() -> Response:
    return FileResponse(_STATIC_DIRECTORY / "inputs.html")


@router.get("/view")
def get_viewer_page() -> Response:
    return FileResponse(_STATIC_DIRECTORY / "viewer.html")


@router.get("/theme.css")
def get_theme() -> Response:
    return Response((files("nucensus.report") / "static/theme.css").read_bytes(), media_type="text/css")


@router.get("/api/inputs")
def list_inputs(catalog: CatalogParameter) -> Response:
    return _encode_json(page_data.describe_inputs(catalog))


@router.get("/api/result")
def open_result(catalog: CatalogParameter, name: str, patch: Index = 0) -> Response:
    """Describe a result or, while it is being opened, the progress of its index."""
    task = catalog.open_result(name, patch)
    if result := task.wait_for_result(_PROGRESS_INTERVAL):
        corrections = page_data.describe_corrections(catalog, result)
        return _encode_json({"result": page_data.describe_result(catalog, result), "corrections": corrections})
    return _encode_json({"index_progress": task.index_progress})


@router.get("/api/revisions")
def get_revisions(result: Result) -> Response:
    """Return what a page polls, to notice another tab's correction, a new prediction or a changed input."""
    revisions = {"result": page_data.get_result_revision(result.directory), "corrections": result.get_snapshot()[0]}
    return _encode_json(revisions | {"input_problem": result.image.problem})


@router.get("/api/corrections")
def get_corrections(catalog: CatalogParameter, result: Result) -> Response:
    return _encode_json(page_data.describe_corrections(catalog, result))


@router.get("/api/tile")
def get_tile(result: Result, exponent: Annotated[int, Query(ge=0, le=24)], column: Index, row: Index) -> Response:
    """The page adds the result's revision to the URL, so the browser may cache a tile."""
    tile = result.image.renderer.render_tile(exponent, column, row)
    if tile is None:
        return _encode_image(Image.new("RGBA", (1, 1)))
    return _encode_image(tile, None if result.image.problem else {"Cache-Control": "private, max-age=3600"})


@router.get("/api/nuclei")
def get_nuclei(result: Result, x: Coordinate, y: Coordinate, size: Coordinate, outlines: bool = True) -> Response:
    if size * result.record.mpp > MAX_BOX_SIZE_UM:
        raise InputError(f"size must be at most {MAX_BOX_SIZE_UM} µm, got {size * result.record.mpp:g}")
    content = result.get_nuclei().encode_box((x, y, x + size, y + size), outlines=outlines)
    return Response(content, media_type="application/octet-stream")


def _encode_nucleus(nuclei: CorrectedNuclei, row: int | None) -> Response:
    description = None if row is None else nuclei.describe_nucleus(row)
    return Response(to_json(description, inf_nan_mode="null"), media_type="application/json")


@router.get("/api/nucleus")
def get_nucleus(result: Result, x: Coordinate, y: Coordinate) -> Response:
    nuclei = result.get_nuclei()
    return _encode_nucleus(nuclei, nuclei.find_at_position(x, y))


@router.get("/api/least-confident")
def get_least_confident(result: Result, hidden: HiddenClasses, skip: Index = 0) -> Response:
    nuclei = result.get_nuclei()
    return _encode_nucleus(nuclei, nuclei.find_least_confident(hidden, skip))


@router.post("/api/selection")
def count_selection(result: Result, selection: Selection) -> Response:
    nuclei = result.get_nuclei()
    class_indices = nuclei.classes[selection.find_rows(nuclei)]
    return _encode_json(np.bincount(class_indices, minlength=len(nuclei.class_names)).tolist())


@router.get("/api/density")
def get_density(result: Result, hidden: HiddenClasses) -> Response:
    density = overlays.render_density(result, hidden)
    return _encode_image(density.image, {"X-Max-Per-Mm2": str(density.max_per_mm2)})


@router.get("/api/exclusions")
def get_exclusions(result: Result) -> Response:
    return _encode_image(overlays.render_exclusions(result))


@router.get("/api/overlays")
def get_overlays(catalog: CatalogParameter, result: Result) -> Response:
    return _encode_json(overlays.describe_overlays(catalog.directory, result))


@router.post("/api/edits")
def add_edit(catalog: CatalogParameter, result: Result, request: EditRequest) -> Response:
    """Store a correction. The response is sent only after it is on disk."""
    with update_edits(result.directory) as edits:
        new_edits = build_edits(result, request)
        edits += new_edits
    summary = {"id": new_edits[0].id, "nucleus_count": sum(len(edit.points) for edit in new_edits)}
    return _encode_json(summary | {"corrections": page_data.describe_corrections(catalog, result)})


@router.delete("/api/edits")
def undo_edit(catalog: CatalogParameter, result: Result, edit_id: str) -> Response:
    with update_edits(result.directory) as edits:
        removed = [edit for edit in edits if edit.id == edit_id]
        if not removed:
            raise InputError("that correction has already been undone")
        edits[:] = [edit for edit in edits if edit.id != edit_id]
    summary = {"action": removed[0].action, "nucleus_count": sum(len(edit.points) for edit in removed)}
    return _encode_json(summary | {"corrections": page_data.describe_corrections(catalog, result)})


@router.post("/api/input-path")
def relocate_input(
    catalog: CatalogParameter, result: Result, path: Annotated[str, Body(embed=True, pattern=r"^[^\x00]+$")]
) -> Response:
    catalog.relocate_input(result, Path(os.path.expanduser(path.strip())))
    return _encode_json({})


def _report_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        detail = error.errors()[0]
        return _encode_json({"error": f"{'.'.join(map(str, detail['loc'][1:]))}: {detail['msg']}"}, 422)
    status_code = 404 if isinstance(error, UnknownResultError) else 400 if isinstance(error, InputError) else 500
    return _encode_json({"error": format_error(error)}, status_code)


def create_app(catalog: Catalog) -> FastAPI:
    """Return the application for ``catalog``, without access control."""
    mimetypes.add_type("text/javascript", ".js")  # The Windows registry may map it to text/plain.
    # The OpenAPI pages load scripts from a CDN, and telemetry would export URLs, which hold the token.
    app = FastAPI(openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})
    app.state.catalog = catalog
    app.include_router(router)
    app.mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))
    app.mount("/leaflet", StaticFiles(directory=leaflet.BASE_DIR))
    for error_type in InputError, OSError, RequestValidationError:
        app.add_exception_handler(error_type, _report_error)
    return app
