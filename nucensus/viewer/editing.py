"""The page's requests for a correction, and their conversion to stored edits."""

import uuid
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field

from nucensus.errors import InputError
from nucensus.results.corrections import Action, ClassName, Edit, compute_prediction_digest
from nucensus.viewer.corrected_nuclei import CorrectedNuclei
from nucensus.viewer.opened_result import OpenedResult

MAX_AREA_NUCLEUS_COUNT = 20_000
MAX_CLASS_COUNT = 100
MAX_CLASS_NAME_LENGTH = 80

Coordinate = Annotated[float, Field(ge=-1e9, le=1e9)]
Position = tuple[Coordinate, Coordinate]


class Selection(BaseModel):
    """The nucleus at ``position``, or the nuclei inside ``polygon`` whose class index is not in ``hidden``."""

    position: Position | None = None
    polygon: Annotated[list[Position], Field(min_length=3, max_length=20_000)] | None = None
    hidden: list[Annotated[int, Field(ge=0, le=2**15)]] = []

    def find_rows(self, nuclei: CorrectedNuclei) -> np.ndarray:
        if self.polygon:
            return nuclei.find_in_polygon(self.polygon, self.hidden)
        row = nuclei.find_at_position(*self.position) if self.position else None
        return np.array([] if row is None else [row], int)


class EditRequest(Selection):
    action: Action
    class_name: ClassName | None = None


def build_edits(result: OpenedResult, request: EditRequest) -> list[Edit]:
    """Return the edits for ``request``. They share an id, so one undo removes them all."""
    if result.image.problem:
        raise InputError("corrections need the input image: give its path first")
    nuclei = result.get_nuclei()
    points_by_class: dict[str | None, list[tuple[float, float]]] = {}
    if request.action == "add_class":
        points_by_class[_validate_new_class(request.class_name, nuclei.class_names)] = []
    elif request.action in ("add", "classify") and request.class_name not in nuclei.class_names:
        raise InputError(f"{request.class_name!r} is not a class of this input; add it first")
    elif request.action == "add":
        points_by_class[request.class_name] = [_validate_position(request.position, result.shape)]
    else:
        rows = request.find_rows(nuclei)
        if not len(rows):
            raise InputError("the selection has no nucleus")
        if len(rows) > MAX_AREA_NUCLEUS_COUNT:
            raise InputError(f"the area has {len(rows):,} nuclei; the limit is {MAX_AREA_NUCLEUS_COUNT:,} at a time")
        for row in rows.tolist():
            current_name = nuclei.class_names[nuclei.classes[row]]
            class_name = {"classify": request.class_name, "confirm": current_name}.get(request.action)
            points_by_class.setdefault(class_name, []).append(nuclei.get_edit_position(row))
    template = Edit(
        id=uuid.uuid4().hex,
        action="delete",
        patch=result.patch,
        input_digest=result.record.made_from.input,
        prediction_digest=compute_prediction_digest(result.record),
        turned_frame=result.image.turned_frame,
    )
    return [
        template.model_copy(update={"action": request.action, "class_name": class_name, "points": points})
        for class_name, points in points_by_class.items()
    ]


def _validate_new_class(name: str | None, class_names: list[str]) -> str:
    if not name or len(name) > MAX_CLASS_NAME_LENGTH:
        raise InputError(f"a class name must have 1 to {MAX_CLASS_NAME_LENGTH} characters")
    if name.casefold() in map(str.casefold, class_names):
        raise InputError(f"the class {name!r} already exists")
    if name.endswith("*"):
        raise InputError("a class name cannot end in *, which marks an ignored class in QuPath")
    if len(class_names) >= MAX_CLASS_COUNT:
        raise InputError(f"an input can have at most {MAX_CLASS_COUNT} classes")
    return name


def _validate_position(position: tuple[float, float] | None, shape: tuple[int, int]) -> tuple[float, float]:
    height, width = shape
    if position is None or not (0 <= position[0] < width and 0 <= position[1] < height):
        raise InputError(f"a missed nucleus must be inside the image of {width} x {height} px")
    return round(position[0], 2), round(position[1], 2)
