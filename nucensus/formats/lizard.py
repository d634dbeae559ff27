"""The .mat label files of Lizard and CoNSeP."""

from pathlib import Path

import numpy as np

from nucensus.errors import InputError

COHORTS = ("consep", "crag", "dpath", "glas", "pannuke")


def get_cohort(name: str) -> str:
    """Return the cohort of a Lizard image name, such as ``crag`` for ``crag_12``."""
    return name.partition("_")[0]


def read_mat(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the instance map, and the class map if the file has ``class``, ``type_map`` or ``inst_type``."""
    from scipy.io import loadmat

    content = loadmat(path, variable_names=["inst_map", "id", "class", "type_map", "inst_uid", "inst_type"])
    if "inst_map" not in content:
        raise InputError("it has no inst_map")
    instances = content["inst_map"]
    if "class" not in content and ("type_map" in content or "inst_type" not in content):
        return instances, content.get("type_map")
    is_nucleus = instances > 0
    classes = content.get("class", content.get("inst_type")).ravel()
    stored_ids = content.get("id", content.get("inst_uid"))
    ids = np.unique(instances[is_nucleus]) if stored_ids is None else stored_ids.ravel()
    if len(ids) != len(classes):
        raise InputError(f"it has {len(ids)} ids but {len(classes)} classes")
    # The leading row (0, 0) gives class 0 to any id that is not listed.
    order = np.argsort(ids)
    ids, classes = np.r_[0, ids[order]], np.r_[0, classes[order]]
    rows = np.searchsorted(ids, instances[is_nucleus], "right") - 1
    class_map = np.zeros(instances.shape, classes.dtype)
    class_map[is_nucleus] = np.where(ids[rows] == instances[is_nucleus], classes[rows], 0)
    return instances, class_map
