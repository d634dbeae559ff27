"""The meaning of each value in the second channel of a label map."""

from collections.abc import Iterable

import numpy as np

from nucensus.errors import InputError
from nucensus.label_maps import UNANNOTATED


class LabelCodes:
    """A table of what each label code tells about a pixel. Every array is indexed by code.

    Code 0 is background, codes 1 to ``class_count`` are outlined nuclei of one class, and ``UNANNOTATED`` tells
    nothing. ``register_code`` allocates the codes in between.

    Attributes
    ----------
    class_masks : numpy.ndarray
        bool (256, 1 + class_count): the classes that the pixel may have. Column 0 is background.
    np_valid, hv_valid : numpy.ndarray
        bool (256,): whether the pixel has a target for that head. The type head has one where ``np_valid`` is set.
    from_model : numpy.ndarray
        bool (256,): the nucleus is a detection of the start model that has no label. Such nuclei preserve what the
        model detects; crops are not sampled around them.

    Examples
    --------
    >>> codes = LabelCodes(3)
    >>> codes.register_code([2]), codes.register_code([1, 2]), codes.register_code([2], has_outline=False)
    (2, 4, 5)
    >>> codes.class_masks[4].tolist(), bool(codes.hv_valid[5])
    ([False, True, True, False], False)
    """

    def __init__(self, class_count: int) -> None:
        self.class_count = class_count
        self.class_masks = np.zeros((UNANNOTATED + 1, 1 + class_count), bool)
        self.np_valid = np.zeros(UNANNOTATED + 1, bool)
        self.hv_valid = np.zeros(UNANNOTATED + 1, bool)
        self.from_model = np.zeros(UNANNOTATED + 1, bool)
        self._codes: dict[tuple[frozenset[int], bool, bool], int] = {}
        for class_id in range(1 + class_count):
            self.register_code([class_id])

    @property
    def is_nucleus(self) -> np.ndarray:
        """bool (256,): the target of the nucleus head. False for background, deleted nuclei and ``UNANNOTATED``."""
        return self.class_masks[:, 1:].any(1)

    @property
    def has_class(self) -> np.ndarray:
        """bool (256,): the code is a nucleus with one class, or with a set that excludes some class."""
        set_sizes = self.class_masks[:, 1:].sum(1)
        return (set_sizes == 1) | ((set_sizes > 0) & (set_sizes < self.class_count))

    def register_code(self, class_ids: Iterable[int], *, has_outline: bool = True, from_model: bool = False) -> int:
        """Return the code of a pixel whose class is one of ``class_ids``, allocating it on first use."""
        key = (frozenset(map(int, class_ids)), has_outline, from_model)
        if key not in self._codes:
            code = len(self._codes)
            if code == UNANNOTATED:
                raise InputError(f"the labels need more than {UNANNOTATED} label codes: use fewer classes")
            self._codes[key] = code
            self.class_masks[code, sorted(key[0])] = True
            self.np_valid[code] = True
            self.hv_valid[code] = has_outline
            self.from_model[code] = from_model
        return self._codes[key]

    def get_class_ids(self, code: int) -> list[int]:
        """Return the class ids that ``code`` allows, with 0 for background."""
        return np.flatnonzero(self.class_masks[code]).tolist()
