"""A teacher's targets: computed once for each training image, or online for each augmented batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from nucensus.config import ModelSpec
from nucensus.datasets.labeled_image import LabeledImage
from nucensus.errors import InputError
from nucensus.formats.checkpoints import load_checkpoint
from nucensus.runtime.engine import load_engine
from nucensus.runtime.threads import map_in_threads
from nucensus.runtime.tta import predict_with_tta


class TeacherTargets(NamedTuple):
    """A teacher's uint8 probabilities for one image: ``np`` (H, W), and ``tp`` (H / s, W / s, 1 + classes)."""

    np: np.ndarray
    tp: np.ndarray


def _validate_teacher_classes(spec: ModelSpec, classes: Sequence[str]) -> None:
    if tuple(spec.classes) != tuple(classes):
        raise InputError(
            f"loss.teacher has the classes {', '.join(spec.classes)}, and the data has {', '.join(classes)}"
        )


def compute_teacher_targets(
    weights: str, images: Sequence[LabeledImage], classes: Sequence[str], device: str
) -> list[TeacherTargets]:
    """Return the teacher's probabilities for each image, averaged over 8 TTA views and scaled to 0-255."""
    engine = load_engine(weights, device=device, tta_count=8)
    _validate_teacher_classes(engine.spec, classes)

    def predict_targets(image: LabeledImage) -> TeacherTargets:
        maps = engine.predict_maps([image.image])[0]
        planes = maps.probability, maps.types.transpose(1, 2, 0)
        return TeacherTargets(*((255 * plane).round().astype(np.uint8, order="C") for plane in planes))

    targets = map_in_threads(predict_targets, images, on_gpu=engine.on_gpu)
    return list(tqdm(targets, "teacher", len(images), disable=None))


class OnlineTeacher(nn.Module):
    """Predicts the student's own augmented crops, so its targets differ at every step. It teaches hv too."""

    def __init__(self, weights: str, classes: Sequence[str]) -> None:
        super().__init__()
        spec, self.network = load_checkpoint(weights)
        _validate_teacher_classes(spec, classes)
        self.requires_grad_(False)

    @torch.no_grad()
    def forward(self, image: Tensor) -> dict[str, Tensor]:
        probability, hv, types = predict_with_tta(self.network, image, 1)
        return {"teacher_np": 255 * probability[:, 0], "teacher_hv": hv, "teacher_tp": 255 * types}
