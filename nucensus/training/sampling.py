"""Training batches. Each is a function of the seed, the step and the rank, so a resumed run sees the same data."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from nucensus import conic
from nucensus.datasets.label_codes import LabelCodes
from nucensus.datasets.labeled_image import LabeledImage
from nucensus.errors import InputError
from nucensus.label_maps import UNANNOTATED
from nucensus.training.augmentation import augment_appearance, sample_affine_matrix, sample_padding_mask
from nucensus.training.distillation import TeacherTargets
from nucensus.training.recipe import Recipe
from nucensus.training.targets import compute_hematoxylin_smoothing, compute_hover_maps, relabel_crop

FINAL_CROP_PROGRESS = 0.85
"""The fraction of the steps after which ``data.final_crop`` applies."""

UNIFORM_CROP_FRACTION = 0.15
"""The fraction of crops that are sampled uniformly and not around a nucleus, so that glass, fat and mucus occur."""

PASTE_SIZE, PASTE_MAX_JITTER = 48, 10
"""The size of the squares of ``augmentation.paste``, and the maximum offset of their nuclei from their centers."""


class BatchPlan(NamedTuple):
    """The crops of one step. ``crop_centers`` and ``paste_centers`` have rows of (image index, y, x).

    Square i is pasted at ``paste_offsets[i]``, which is (crop index, top, left). ``rng`` then draws the augmentation.
    """

    crop_size: int
    crop_centers: np.ndarray
    paste_centers: np.ndarray
    paste_offsets: np.ndarray
    rng: np.random.Generator


class AnchorSampler:
    """Samples (image index, y, x) rows: annotated pixels, and nuclei with weight (class's count) ** -``boost``."""

    def __init__(self, images: Sequence[LabeledImage], codes: LabelCodes) -> None:
        nuclei, background_anchors = [], []
        for index, image in enumerate(images):
            rows, columns = (2 * axis for axis in np.nonzero(image.labels[::2, ::2, 0]))
            labels = image.labels[rows, columns]
            first = np.unique(labels[:, 0], return_index=True)[1]
            nuclei.append(np.column_stack([np.full(len(first), index), rows[first], columns[first], labels[first, 1]]))
            annotated = 32 * np.argwhere(image.labels[::32, ::32, 1] != UNANNOTATED)
            background_anchors.append(np.column_stack([np.full(len(annotated), index), annotated]))
        table = np.concatenate(nuclei)
        table = table[~codes.from_model[table[:, 3]]]
        if not len(table):
            raise InputError("the training images have no labeled nuclei")
        self._anchors = np.concatenate([table[:, :3], *background_anchors])
        class_set_ids = np.unique(codes.class_masks, axis=0, return_inverse=True)[1].ravel()[table[:, 3]]
        self._class_counts = np.bincount(class_set_ids)[class_set_ids]
        self._cumulative_weights: dict[float, np.ndarray] = {}

    def sample(self, count: int, boost: float, rng: np.random.Generator) -> np.ndarray:
        if boost not in self._cumulative_weights:
            weights = self._class_counts ** -float(boost)
            background_count = len(self._anchors) - len(weights)
            background_weights = np.full(background_count, UNIFORM_CROP_FRACTION / max(1, background_count))
            weights = weights / weights.sum() * (1 - UNIFORM_CROP_FRACTION)
            self._cumulative_weights[boost] = np.cumsum(np.r_[weights, background_weights])
        cumulative = self._cumulative_weights[boost]
        return self._anchors[np.searchsorted(cumulative, rng.random(count) * cumulative[-1])]


class CropBatchDataset(Dataset):
    """``dataset[step]`` is a dictionary of tensors with the crops along the first axis.

    ``image`` is uint8 (S, S, 3), ``codes`` uint8 (S, S) and ``hv`` float16 (2, S, S). ``loss.tp_nucleus`` adds
    ``instances`` (S / 2, S / 2), and ``loss.smoothing`` adds ``smoothing`` (S, S). ``teacher_targets`` add
    ``teacher_np`` (S, S) and ``teacher_tp`` (1 + classes, s, s).
    """

    def __init__(
        self, images: Sequence[LabeledImage], codes: LabelCodes, recipe: Recipe, rank: int = 0, world_size: int = 1
    ) -> None:
        self.images, self.recipe, self.rank, self.world_size = images, recipe, rank, world_size
        self.teacher_targets: dict[int, TeacherTargets] = {}
        self.patch_centers = [
            (index, y + conic.PATCH_SIZE // 2, x + conic.PATCH_SIZE // 2)
            for index, image in enumerate(images)
            for y, x in conic.compute_patch_corners(*np.maximum(image.image.shape[:2], conic.PATCH_SIZE))
        ]
        self.steps_per_epoch = max(1, len(self.patch_centers) // (recipe.data.batch_size * world_size))
        self.step_count = recipe.schedule.steps or recipe.schedule.epochs * self.steps_per_epoch
        if recipe.data.sampling == "nuclei" or recipe.augmentation.paste:
            self.anchors = AnchorSampler(images, codes)

    def __getitem__(self, step: int) -> dict[str, torch.Tensor]:
        plan = self._plan_batch(step)
        crops = [self._extract_crop(index, y, x, plan.crop_size, plan.rng) for index, y, x in plan.crop_centers]
        for (index, y, x), (crop_index, top, left) in zip(plan.paste_centers, plan.paste_offsets, strict=True):
            _paste_square(self._extract_crop(index, y, x, PASTE_SIZE, plan.rng), crops[crop_index], top, left)
        return default_collate([crop | {"hv": torch.from_numpy(crop["hv"]).half()} for crop in crops])

    def list_used_images(self, first_step: int) -> list[int]:
        """Return the indices of the images that the steps from ``first_step`` on crop from."""
        indices: set[int] = set()
        for step in range(first_step, self.step_count):
            plan = self._plan_batch(step)
            indices.update(plan.crop_centers[:, 0].tolist(), plan.paste_centers[:, 0].tolist())
            if len(indices) == len(self.images):
                break
        return sorted(indices)

    def _plan_batch(self, step: int) -> BatchPlan:
        config = self.recipe.data
        rng = np.random.default_rng([self.recipe.seed, step, self.rank])
        is_final = step >= FINAL_CROP_PROGRESS * self.step_count
        size = config.final_crop if config.final_crop and is_final else config.crop
        if config.sampling == "patches":
            epoch, batch_index = divmod(step, self.steps_per_epoch)
            order = np.random.default_rng([self.recipe.seed, epoch]).permutation(len(self.patch_centers))
            start = (batch_index * self.world_size + self.rank) * config.batch_size
            indices = order.take(range(start, start + config.batch_size), mode="wrap")
            centers = np.array([self.patch_centers[index] for index in indices])
            max_jitter = max(0, conic.PATCH_SIZE - size) // 2
        else:
            centers = self.anchors.sample(config.batch_size, config.rare_boost, rng)
            max_jitter = size * 3 // 8
        centers[:, 1:] += rng.integers(-max_jitter, max_jitter + 1, (len(centers), 2))
        paste_centers = paste_offsets = np.zeros((0, 3), int)
        if probability := self.recipe.augmentation.paste:
            is_replaced = rng.random((len(centers), size // PASTE_SIZE, size // PASTE_SIZE)) < probability
            paste_offsets = np.argwhere(is_replaced) * (1, PASTE_SIZE, PASTE_SIZE)
            paste_centers = self.anchors.sample(len(paste_offsets), 1, rng)
            paste_centers[:, 1:] += rng.integers(-PASTE_MAX_JITTER, PASTE_MAX_JITTER + 1, (len(paste_centers), 2))
        return BatchPlan(size, centers, paste_centers, paste_offsets, rng)

    def _extract_crop(self, index: int, y: int, x: int, size: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        source, augmentation = self.images[index], self.recipe.augmentation
        matrix = sample_affine_matrix(augmentation, rng)
        extent = np.array(source.image.shape[1::-1])
        half_extent = np.minimum(np.ceil(np.abs(matrix).sum(1) * size / 2), extent // 2)
        center = np.clip((x, y), half_extent, extent - half_extent) - 0.5

        def warp_array(array: np.ndarray, interpolation: int, stride: int = 1, **border: object) -> np.ndarray:
            output_size = size // stride
            offset = (center + 0.5) / stride - 0.5 - matrix.sum(1) * (output_size - 1) / 2
            options: dict = {"flags": interpolation | cv2.WARP_INVERSE_MAP, "borderMode": cv2.BORDER_REFLECT, **border}
            return cv2.warpAffine(array, np.column_stack([matrix, offset]), (output_size, output_size), **options)

        is_grid_aligned = np.array_equal(matrix, matrix.round())
        image = warp_array(source.image, cv2.INTER_NEAREST if is_grid_aligned else cv2.INTER_CUBIC)
        labels = warp_array(
            source.labels, cv2.INTER_NEAREST, borderMode=cv2.BORDER_CONSTANT, borderValue=(0, UNANNOTATED)
        )
        image = augment_appearance(image, augmentation, rng)
        padding: np.ndarray | slice = slice(0)
        if rng.random() < augmentation.blank:
            padding, gray_level = sample_padding_mask(size, rng)
            image[padding], labels[padding] = gray_level, 0
        instances = relabel_crop(labels[..., 0])
        crop = {"image": image, "codes": labels[..., 1].astype(np.uint8), "hv": compute_hover_maps(instances)}
        if self.recipe.loss.tp_nucleus:
            crop["instances"] = instances[::2, ::2].copy()
        if self.recipe.loss.smoothing:
            crop["smoothing"] = compute_hematoxylin_smoothing(image)
        if self.teacher_targets:
            targets = self.teacher_targets[index]
            stride = targets.np.shape[0] // targets.tp.shape[0]
            crop["teacher_np"] = warp_array(targets.np, cv2.INTER_LINEAR)
            crop["teacher_tp"] = warp_array(targets.tp, cv2.INTER_LINEAR, stride).transpose(2, 0, 1).copy()
            crop["teacher_np"][padding] = 0
        return crop


def _paste_square(square: dict[str, np.ndarray], crop: dict[str, np.ndarray], top: int, left: int) -> None:
    """Write each array of ``square`` over that of ``crop``, at its own stride. Cut nuclei keep their hv targets."""
    for name, source in square.items():
        target = crop[name]
        if name == "image":
            source, target = source.transpose(2, 0, 1), target.transpose(2, 0, 1)
        elif name == "instances":
            source = source + (source > 0) * target.max()
        size = source.shape[-1]
        y, x = top * size // PASTE_SIZE, left * size // PASTE_SIZE
        target[..., y : y + size, x : x + size] = source
