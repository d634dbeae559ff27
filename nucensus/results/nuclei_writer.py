"""The streaming, resumable writer of ``nuclei.csv``, ``nuclei.geojson`` and ``nuclei.parquet``.

The two text files are append-only, so a resumed run truncates them to the saved sizes. A Parquet file cannot be
reopened, so a resumed run rebuilds it from the text files.
"""

import csv
import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from nucensus.detections import TileDetections
from nucensus.errors import wrap_read_errors
from nucensus.formats.atomic import get_partial_path
from nucensus.formats.nuclei_text import GEOJSON_FOOTER, GEOJSON_HEADER, NucleiTextEncoder
from nucensus.formats.tables import escape_formula

NUCLEI_FILE_NAMES = ("nuclei.csv", "nuclei.geojson", "nuclei.parquet")
_MAX_PENDING_TILE_COUNT = 16

type ResumeState = dict[str, Any]


class NucleiWriter:
    """A detection sink that writes the per-nucleus files. They have temporary names until ``finish``.

    Parameters
    ----------
    result_directory : Path
        An existing directory.
    class_names : sequence of str
        The names of class ids 1, 2 and so on.
    resume_state : dict
        The last state that an interrupted run passed to ``save_progress``, or an empty dict. The writer restarts at
        tile row 0 if a text file is shorter than ``resume_state["sizes"]`` or has other columns.
    save_progress : callable, optional
        Receives the resume state after each row of tiles, once that row is on disk.
    """

    def __init__(
        self,
        result_directory: Path,
        class_names: Sequence[str],
        resume_state: ResumeState,
        save_progress: Callable[[ResumeState], None] | None = None,
    ) -> None:
        from nucensus.formats.geoparquet import GeoParquetWriter  # Stacks are predicted without pyarrow.

        self._class_names = class_names
        self._save_progress = save_progress
        self._encoder = NucleiTextEncoder(class_names)
        self._paths = [result_directory / name for name in NUCLEI_FILE_NAMES]
        self._csv_path, self._geojson_path, parquet_path = map(get_partial_path, self._paths)
        if not self._can_resume(resume_state):
            resume_state = {"row": 0, "sizes": [0, 0], "counts": [0] * len(class_names), "confidence": 0}
        self.first_row: int = resume_state["row"]
        self.counts = np.array(resume_state["counts"])
        self._current_row = self.first_row
        self._confidence_sum: float = resume_state["confidence"]
        with ExitStack() as stack:
            self._csv_file = stack.enter_context(self._csv_path.open("ab"))
            self._geojson_file = stack.enter_context(self._geojson_path.open("ab"))
            self._parquet_writer = GeoParquetWriter(parquet_path, class_names)
            stack.callback(self._parquet_writer.close)
            # This writer is the pipeline's only serial stage, so half of its work runs in a second thread.
            self._parquet_thread = stack.enter_context(ThreadPoolExecutor(1, "nucensus-parquet"))
            self._parquet_tasks: deque[Future[None]] = deque()
            headers = {self._csv_file: self._encoder.csv_header, self._geojson_file: GEOJSON_HEADER}
            for (file, header), size in zip(headers.items(), resume_state["sizes"], strict=True):
                file.truncate(size)
                file.seek(size)
                if size == 0:
                    file.write(header)
            if self.nucleus_count:
                with wrap_read_errors(result_directory):
                    self._rebuild_parquet()
            self._open_files = stack.pop_all()

    def _can_resume(self, resume_state: ResumeState) -> bool:
        if not resume_state.get("sizes"):
            return False
        for path, size in zip((self._csv_path, self._geojson_path), resume_state["sizes"], strict=True):
            if not path.exists() or path.stat().st_size < size:
                return False
        with self._csv_path.open("rb") as file:
            return file.read(len(self._encoder.csv_header)) == self._encoder.csv_header

    def _rebuild_parquet(self) -> None:
        """Copy the rows of the truncated text files to the Parquet file, in batches."""
        from nucensus.formats.geojson import iterate_geojson_outlines

        class_ids = {escape_formula(name): class_id for class_id, name in enumerate(self._class_names, 1)}
        with self._csv_path.open(encoding="utf-8", newline="") as csv_file:
            csv_rows = islice(csv.reader(csv_file), 1, None)
            for outlines in iterate_geojson_outlines(self._geojson_path):
                rows = list(islice(csv_rows, len(outlines.ids)))
                self._parquet_writer.add_rows(
                    int(outlines.ids[0]),
                    np.array([class_ids[row[1]] for row in rows]),
                    np.array([row[2:] for row in rows], np.float64),
                    outlines.corners,
                    outlines.offsets,
                )

    @property
    def nucleus_count(self) -> int:
        """The number of nuclei written, those of an interrupted run included."""
        return int(self.counts.sum())

    @property
    def mean_confidence(self) -> float | None:
        """The mean confidence to three decimals, or None if there are no nuclei."""
        return round(self._confidence_sum / self.nucleus_count, 3) if self.nucleus_count else None

    def add_tile(self, detections: TileDetections) -> None:
        """Append a tile's nuclei, with the next ids. Tiles arrive in row-major order."""
        if self._save_progress and detections.row > self._current_row:
            self._current_row = detections.row
            self._save_progress(self._flush_resume_state())
        if not len(detections.classes):
            return
        first_id = self.nucleus_count + 1
        values = detections.stack_columns()
        self._csv_file.write(self._encoder.encode_csv_rows(first_id, detections.classes, values))
        self._geojson_file.write(self._encoder.encode_geojson_features(first_id, detections))
        parquet_rows = first_id, detections.classes, values, detections.corners, detections.offsets
        self._parquet_tasks.append(self._parquet_thread.submit(self._parquet_writer.add_rows, *parquet_rows))
        self._wait_for_parquet(_MAX_PENDING_TILE_COUNT)
        self.counts += np.bincount(detections.classes - 1, minlength=len(self._class_names))
        self._confidence_sum += float(detections.features[:, 0].sum())

    def _wait_for_parquet(self, max_pending_count: int) -> None:
        """Block until at most ``max_pending_count`` tiles are queued, and raise any error of the Parquet thread."""
        while len(self._parquet_tasks) > max_pending_count:
            self._parquet_tasks.popleft().result()

    def _flush_resume_state(self) -> ResumeState:
        text_files = self._csv_file, self._geojson_file
        for file in text_files:
            file.flush()
            os.fsync(file.fileno())
        return {
            "row": self._current_row,
            "sizes": [file.tell() for file in text_files],
            "counts": self.counts.tolist(),
            "confidence": self._confidence_sum,
        }

    def close(self) -> None:
        """Release the files, and leave them under their temporary names."""
        self._open_files.close()

    def finish(self) -> None:
        """Complete the files and give them their final names."""
        self._geojson_file.write(GEOJSON_FOOTER)
        self._wait_for_parquet(0)
        self._parquet_writer.finish()
        self.close()
        for path in self._paths:
            os.replace(get_partial_path(path), path)
