"""One result that the viewer holds open, and the revision by which a page notices changes on disk."""

import threading
from collections.abc import Callable
from pathlib import Path

from nucensus import conic
from nucensus.errors import InputError
from nucensus.results.corrections import CORRECTIONS_FILE_NAME, Edit, read_edits, replay_edits
from nucensus.results.records import StoredResult
from nucensus.viewer.corrected_nuclei import CorrectedNuclei
from nucensus.viewer.input_image import InputImage, get_file_revision
from nucensus.viewer.nuclei_files import open_stored_nuclei

_BYTES_PER_NUCLEUS = 100


class OpenedResult:
    """The pixels and nuclei of an image, a slide or one patch of a stack. All methods are thread-safe."""

    def __init__(
        self, result: StoredResult, patch: int, input_path: Path, report_progress: Callable[[float], None]
    ) -> None:
        self.name, self.directory, self.record = result
        self.patch = patch
        if patch >= (patch_count := self.record.patches or 1):
            raise InputError(f"patch must be from 0 to {patch_count - 1}, got {patch}")
        self.shape = self.record.height or conic.PATCH_SIZE, self.record.width or conic.PATCH_SIZE
        self._stored = open_stored_nuclei(self.directory, self.record, patch, report_progress)
        self.image = InputImage(input_path, self.directory, self.record, patch, self.shape)
        self._lock = threading.Lock()
        self._revision: str | None = None

    @property
    def byte_count(self) -> int:
        """An estimate of the memory that this object holds."""
        return len(self._stored.table) * _BYTES_PER_NUCLEUS + self.image.byte_count

    def get_snapshot(self) -> tuple[str, list[Edit], CorrectedNuclei]:
        """Return the revision of the corrections file, its edits, and the nuclei with them applied."""
        with self._lock:
            revision = get_file_revision(self.directory / CORRECTIONS_FILE_NAME)
            if revision != self._revision:
                self._edits = read_edits(self.directory)
                corrections = replay_edits(self._edits, self.record)
                self._nuclei = CorrectedNuclei(self._stored, corrections, self.record.mpp, self.patch)
                self._revision = revision
            return revision, self._edits, self._nuclei

    def get_nuclei(self) -> CorrectedNuclei:
        return self.get_snapshot()[2]
