"""A model's settings, and the validation of typed settings from TOML or JSON tables."""

import difflib
import typing
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, is_dataclass
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, with_config

from nucensus import conic
from nucensus.errors import InputError
from nucensus.label_maps import UNANNOTATED

Table = dict[str, Any]
STRICT_KEYS = ConfigDict(extra="forbid")
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
NonNegativeNumber = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
PositiveInteger = Annotated[int, Field(strict=True, ge=1)]


@with_config(STRICT_KEYS)
@dataclass(frozen=True)
class PostprocessingConfig:
    """The conversion of maps to nuclei. Areas are in pixels at the model's pixel size."""

    method: Literal["slope", "convnext", "baseline"] = "slope"
    threshold: Fraction = 0.5
    min_area: PositiveInteger = 10
    marker_slope: Number = 0.0
    marker_area: PositiveInteger = 3
    min_certainty: Fraction = 0.0
    class_factors: tuple[NonNegativeNumber, ...] = ()


@with_config(STRICT_KEYS)
@dataclass(frozen=True)
class ModelSpec:
    """Everything but the weights that is needed to run a model.

    ``trained_on`` names the images that the model, its parents and its teachers were trained on, and ``held_out``
    the validation images of its own run that none of them was trained on. None means that they were not recorded.
    """

    architecture: str
    options: dict = field(default_factory=dict)
    classes: tuple[str, ...] = conic.CLASSES
    mpp: Annotated[float, Field(ge=0.01, le=100)] = conic.MPP
    postprocessing: PostprocessingConfig = PostprocessingConfig()
    trained_on: tuple[str, ...] | None = None
    held_out: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        class_count, factor_count = len(self.classes), len(self.postprocessing.class_factors)
        if not 0 < class_count < UNANNOTATED or not all(name.strip() for name in self.classes):
            raise InputError(f"classes must be 1 to {UNANNOTATED - 1} non-empty names, got {self.classes!r:.80}")
        name, occurrences = Counter(name.casefold() for name in self.classes).most_common(1)[0]
        if occurrences > 1:
            raise InputError(f"classes has the name {name!r} {occurrences} times")
        if factor_count not in (0, class_count):
            raise InputError(f"postprocessing.class_factors has {factor_count} numbers for {class_count} classes")


def migrate_header(header: Table, migrations: Sequence[Callable[[Table], Table]]) -> Table:
    """Return ``header`` in the latest format, without its ``format_version``.

    ``migrations[n]`` converts version n + 1 to n + 2.
    """
    header = dict(header)
    version, latest_version = header.pop("format_version", None), len(migrations) + 1
    if type(version) is not int or version < 1:
        raise InputError(f"format_version must be a positive integer, got {version!r:.80}")
    if version > latest_version:
        raise InputError(f"it has format version {version}, and this Nucensus reads up to {latest_version}: upgrade it")
    for migration in migrations[version - 1 :]:
        header = migration(header)
    return header


def validate_settings[Settings](schema: type[Settings], table: Any, key_prefix: str = "") -> Settings:
    """Build ``schema``, a dataclass or a pydantic model, from ``table``.

    Raises ``InputError`` with the dotted key of the first invalid value, or the nearest match of an unknown key.
    """
    try:
        return _get_adapter(typing.cast(type, schema)).validate_python(table)
    except ValidationError as error:
        detail = error.errors()[0]
    if isinstance(cause := detail.get("ctx", {}).get("error"), InputError):
        raise cause from None
    location = detail["loc"]
    key = key_prefix + ".".join(map(str, location))
    if detail["type"] in ("unexpected_keyword_argument", "extra_forbidden"):
        known_keys = _list_keys(schema, location[:-1])
        nearest = difflib.get_close_matches(str(location[-1]), known_keys, n=1)
        hint = f"did you mean {nearest[0]}?" if nearest else f"the keys are {', '.join(known_keys)}"
        raise InputError(f"unknown key {key}; {hint}")
    if detail["type"] == "missing":
        raise InputError(f"the key {key} is missing")
    expectation = detail["msg"].removeprefix("Input ")
    raise InputError(f"{key.rstrip('.') or 'the settings'} {expectation}, got {detail['input']!r:.80}")


@cache
def _get_adapter(schema: type) -> TypeAdapter:
    return TypeAdapter(schema)


def _list_keys(schema: Any, location: tuple[int | str, ...]) -> list[str]:
    """Return the field names of the table at ``location`` in ``schema``."""
    is_model = isinstance(schema, type) and issubclass(schema, BaseModel)
    if not is_model and not is_dataclass(schema):
        return []
    fields = {k: f.annotation for k, f in schema.model_fields.items()} if is_model else typing.get_type_hints(schema)
    return _list_keys(fields.get(str(location[0])), location[1:]) if location else list(fields)
