"""The current path of a result's input, which the user can update in the viewer after moving the file."""

import json
from pathlib import Path

from nucensus.errors import wrap_read_errors
from nucensus.formats.atomic import write_text
from nucensus.results.records import ResultRecord

LOCATION_FILE_NAME = "input_location.json"


def find_input_path(result_directory: Path, record: ResultRecord) -> Path:
    """Return the path that ``save_input_path`` stored for this input if it exists, and otherwise ``record.input``."""
    location_path = result_directory / LOCATION_FILE_NAME
    if location_path.exists():
        with wrap_read_errors(location_path):
            location = json.loads(location_path.read_bytes())
            if location["input_digest"] == record.made_from.input and Path(location["input"]).exists():
                return Path(location["input"])
    return Path(record.input)


def save_input_path(result_directory: Path, record: ResultRecord, input_path: Path) -> None:
    """Store ``input_path``, whose content the caller has verified against ``record.made_from.input``."""
    location = {"format_version": 1, "input": str(input_path), "input_digest": record.made_from.input}
    write_text(result_directory / LOCATION_FILE_NAME, json.dumps(location, indent=1) + "\n")
