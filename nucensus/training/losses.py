"""The papers' losses. All take soft targets of shape (N, C, H, W), and ignore a pixel whose target is all zeros."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nucensus.datasets.label_codes import LabelCodes
from nucensus.networks import Maps
from nucensus.training.recipe import LossConfig


class CodeTables(NamedTuple):
    """``LabelCodes`` as float tensors on the training device.

    ``pixel_values`` (256, 4) holds each code's np validity, hv validity, np target and np weight. ``class_sets``
    (K, 1 + classes) holds the class masks of the K codes after the single classes.
    """

    pixel_values: Tensor
    class_sets: Tensor

    @classmethod
    def from_codes(cls, codes: LabelCodes, config: LossConfig, device: torch.device | str = "cpu") -> "CodeTables":
        class_weights = config.class_weights[: codes.class_count]
        weights = torch.ones(len(codes.np_valid))
        weights[1 : 1 + len(class_weights)] = torch.tensor(class_weights)
        flags = [torch.tensor(flag).float() for flag in (codes.np_valid, codes.hv_valid, codes.is_nucleus)]
        class_sets = torch.tensor(codes.class_masks[codes.np_valid][1 + codes.class_count :]).float()
        return cls(torch.stack([*flags, weights], 1).to(device), class_sets.to(device))


def compute_focal_loss(log_probability: Tensor, target: Tensor, gamma: float = 2) -> Tensor:
    """Return the mean over pixels of -sum(t * (1 - p) ** gamma * log p). Gamma 0 gives the cross-entropy."""
    if gamma:
        target = target * (1 - log_probability.exp()) ** gamma
    return -(target * log_probability).sum() * target.shape[1] / target.numel()


def compute_dice_loss(probability: Tensor, target: Tensor, smooth: float = 1e-3) -> Tensor:
    """Return one minus the Dice coefficient of each channel over the whole batch, summed over channels."""
    overlap, total = (values.sum((2, 3)).sum(0) for values in (probability * target, probability + target))
    return (1 - (2 * overlap + smooth) / (total + smooth)).sum()


def compute_gradient_loss(error: Tensor, mask: Tensor) -> Tensor:
    """Return the mean square, where ``mask`` (N, 1, H, W) is 1, of h's horizontal and v's vertical gradient.

    The gradient is linear, so it is taken once, of ``error``: the predicted minus the true hv map.
    """
    x = torch.arange(-2.0, 3.0, device=error.device).expand(5, 5)
    kernels = torch.stack([x, x.T])[:, None] / (x**2 + x.T**2).clamp(min=1)
    gradient = F.conv2d(error, kernels, padding=2, groups=2)
    return (gradient**2 * mask).sum() / (2 * mask.sum()).clamp(min=1)


def compute_nucleus_loss(probability: Tensor, target: Tensor, instances: Tensor, class_count: int) -> Tensor:
    """Return the mean over nuclei of the cross-entropy of their class probabilities, summed as in post-processing.

    ``instances`` (N, H, W) holds small ids, with 0 for background. The other tensors have a channel for each of
    ``class_count`` classes, then one for each class set.
    """
    channels = F.interpolate(torch.cat([probability, target], 1), instances.shape[1:]).flatten(2)
    id_limit = channels.shape[2] // 8
    ids = instances.flatten(1).long()[:, None]
    ids = (ids * (ids < id_limit)).expand_as(channels)
    sums = channels.new_zeros(*channels.shape[:2], id_limit).scatter_add(2, ids, channels)
    predicted, true = sums[..., 1:].chunk(2, 1)
    predicted = predicted / predicted[:, :class_count].sum(1, keepdim=True).clamp(min=1e-6)
    true = F.normalize(true, p=1, dim=1, eps=1e-6)
    return -(true * (predicted + 1e-6).log()).sum() / true.sum().clamp(min=1)


def compute_losses(maps: Maps, batch: dict[str, Tensor], config: LossConfig, tables: CodeTables) -> dict[str, Tensor]:
    """Return the weighted loss of each head, for a batch of ``CropBatchDataset``."""
    np_logits, hv, tp_logits = (output.float().contiguous() for output in maps)
    np_valid, hv_valid, is_nucleus, np_weights = tables.pixel_values[batch["codes"].long()][:, None].unbind(-1)

    np_target = is_nucleus
    if config.teacher:
        np_target = is_nucleus.lerp(batch["teacher_np"][:, None] / 255 * np_valid, config.teacher_share)
    np_targets = torch.cat([np_valid - np_target, np_target], 1)
    log_np = F.logsigmoid(torch.cat([-np_logits, np_logits], 1))
    np_entropy = compute_focal_loss(log_np, np_targets * np_weights, 0)
    np_dice = compute_dice_loss(log_np.exp() * np_valid, np_targets)

    hv_target, outlined = batch["hv"].float(), is_nucleus * hv_valid
    if "teacher_hv" in batch:
        hv_target = hv_target.lerp(batch["teacher_hv"], config.teacher_share * outlined)
    hv_mask = outlined if config.hv_inside else hv_valid
    hv_error = (hv - hv_target) * hv_mask
    hv_mse = hv_error.square().sum() / (2 * hv_mask.sum()).clamp(min=1)
    return {
        "np": config.np_entropy * np_entropy + config.np_dice * np_dice,
        "hv": config.hv_mse * hv_mse + config.hv_gradient * compute_gradient_loss(hv_error, outlined),
        "tp": _compute_type_loss(tp_logits, batch, np_valid, config, tables.class_sets),
    }


def _compute_type_loss(
    logits: Tensor, batch: dict[str, Tensor], valid: Tensor, config: LossConfig, class_sets: Tensor
) -> Tensor:
    """A class set is scored as one more class, whose probability is the sum of its members' probabilities."""
    codes, channel_count = batch["codes"][:, None], logits.shape[1]
    used_codes = torch.arange(channel_count + len(class_sets), device=logits.device, dtype=codes.dtype)
    targets = (codes == used_codes.view(1, -1, 1, 1)).float()
    if config.smoothing:
        targets = targets * batch["smoothing"][:, None]
    stride = codes.shape[-1] // logits.shape[-1]
    targets, valid = F.avg_pool2d(targets, stride), F.avg_pool2d(valid, stride)
    if config.teacher:
        teacher_probabilities = F.adaptive_avg_pool2d(batch["teacher_tp"] / 255, logits.shape[-1]) * valid
        targets = targets.lerp(F.pad(teacher_probabilities, (0, 0, 0, 0, 0, len(class_sets))), config.teacher_share)

    log_probabilities = logits.log_softmax(1)
    probabilities = log_probabilities.exp()
    # Dice needs a target for every class, which the pixels of a class set lack.
    dice_mask = valid - targets[:, channel_count:].sum(1, keepdim=True)
    loss = config.tp_dice * compute_dice_loss(probabilities * dice_mask, targets[:, :channel_count])
    set_probabilities = (probabilities[:, None] * class_sets[..., None, None]).sum(2)
    log_probabilities = torch.cat([log_probabilities, (set_probabilities + 1e-8).log()], 1)
    loss += config.tp_entropy * compute_focal_loss(log_probabilities, targets, 0)
    loss += config.tp_focal * compute_focal_loss(log_probabilities, targets)
    if config.tp_nucleus:
        is_nucleus = F.pad(1 - class_sets[:, 0], (channel_count - 1, 0), value=1).view(1, -1, 1, 1)
        loss += config.tp_nucleus * compute_nucleus_loss(
            log_probabilities[:, 1:].exp(), targets[:, 1:] * is_nucleus, batch["instances"], channel_count - 1
        )
    return loss
