"""The network that a run starts from, and the record of the images behind it."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from nucensus.config import ModelSpec
from nucensus.datasets.loading import DatasetSplit
from nucensus.formats.checkpoints import load_checkpoint
from nucensus.networks import Network, build_network
from nucensus.runtime.ensemble import load_members
from nucensus.training.recipe import Recipe


def initialize_network(recipe: Recipe, split: DatasetSplit, *, resuming: bool) -> tuple[ModelSpec, Network]:
    """Return a new network on an ImageNet encoder, or ``network.start_from`` with a head for the split's classes."""
    config, classes = recipe.network, tuple(split.classes)
    ancestors = [spec for _, spec, _ in load_members(recipe.loss.teacher)] if recipe.loss.teacher else []
    if config.start_from is None:
        spec = ModelSpec(config.architecture, config.options, classes, postprocessing=recipe.postprocessing)
        network = build_network(spec, pretrained=config.pretrained and not resuming)
        return _record_images(spec, split, ancestors), network

    parent_spec, parent = load_checkpoint(config.start_from)
    spec = replace(parent_spec, classes=classes, postprocessing=recipe.postprocessing)
    network = build_network(spec)
    state_dict = parent.state_dict()
    row_by_name = {name.casefold(): row for row, name in enumerate(parent_spec.classes, 1)}
    for key in (f"{network.TYPE_LAYER}.weight", f"{network.TYPE_LAYER}.bias"):
        rows = state_dict[key]
        # A class of the same name keeps its row; a new one starts as the mean of the nucleus classes.
        class_rows = [
            rows[row_by_name[name]] if name in row_by_name else rows[1:].mean(0) for name in map(str.casefold, classes)
        ]
        state_dict[key] = torch.stack([rows[0], *class_rows])
    network.load_state_dict(state_dict)
    return _record_images(spec, split, [parent_spec, *ancestors]), network


def _record_images(spec: ModelSpec, split: DatasetSplit, ancestors: Iterable[ModelSpec]) -> ModelSpec:
    """An ancestor that recorded no images, such as a version 1 checkpoint, adds none."""
    trained_on = {image.source for image in split.train}
    for ancestor in ancestors:
        trained_on.update(ancestor.trained_on or ())
    held_out = {image.source for image in split.valid} - trained_on
    return replace(spec, trained_on=tuple(sorted(trained_on)), held_out=tuple(sorted(held_out)))
