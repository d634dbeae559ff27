"""The archive of checkpoints that the challenge platform accepts as an uploaded model."""

import logging
import tarfile
from pathlib import Path

from nucensus.errors import UsageError
from nucensus.formats.atomic import get_partial_path
from nucensus.formats.checkpoints import resolve_weights_path
from nucensus.formats.manifest import replace_file
from nucensus.runtime.ensemble import Weights, load_members, merge_specs

log = logging.getLogger(__name__)


def pack_checkpoints(weights: Weights, archive_path: Path) -> None:
    """Validate the model or ensemble ``weights``, and write its checkpoints to the .tar.gz ``archive_path``."""
    if not archive_path.name.endswith(".tar.gz"):
        raise UsageError(f"the platform accepts only a .tar.gz file, not {archive_path.name}")
    members = load_members(weights)
    merge_specs(members)
    archive_path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = get_partial_path(archive_path)
    try:
        with tarfile.open(partial_path, "w:gz", compresslevel=1) as archive:
            for number, member in enumerate(members, 1):
                path = resolve_weights_path(member.name)
                # The default mode is readable by the container's user. The prefix keeps the members in order.
                info = tarfile.TarInfo(f"{number:02d}-{path.stem}.safetensors")
                info.size = path.stat().st_size
                with path.open("rb") as file:
                    archive.addfile(info, file)
        replace_file(partial_path, archive_path, recorded_digest=None)
    finally:
        partial_path.unlink(missing_ok=True)
    log.info("%d checkpoint(s) packed into %s", len(members), archive_path)
