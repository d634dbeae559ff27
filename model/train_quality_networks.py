"""Train a quality-control network on one CPU core, and write it to ``weights/quality``."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import safetensors.torch
import torch
from quality_data import PHOTOGRAPHS, TissueImage, read_sample_image, read_tissue_images
from quality_samples import IGNORE_INDEX, CropSampler, sample_classifier_input, sample_segmenter_input
from torch.nn.functional import cross_entropy

from nucensus.networks.quality_networks import (
    ArtifactSegmenter,
    InputClassifier,
    compute_features,
    load_quality_network,
)
from nucensus.resources import get_resource_directory

STEP_COUNTS = {"classifier": 5000, "segmenter": 4000}
LEARNING_RATE = 6e-3


def compute_classifier_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    stain_count = len(InputClassifier.STAIN_CLASSES)
    stain_loss = cross_entropy(logits[:, :stain_count], labels[:, 0])
    return stain_loss + cross_entropy(logits[:, stain_count:], labels[:, 1], ignore_index=IGNORE_INDEX)


def build_network[Module: (InputClassifier, ArtifactSegmenter)](network_class: type[Module], resume: bool) -> Module:
    return load_quality_network(network_class).train().requires_grad_() if resume else network_class()


def train_network(
    network: torch.nn.Module,
    sample_input: Callable[[], tuple[np.ndarray, np.ndarray]],
    compute_loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    step_count: int,
    batch_size: int,
) -> None:
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(network.parameters(), LEARNING_RATE, weight_decay=0.03, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=step_count, pct_start=0.1)
    losses = []
    for step in range(1, step_count + 1):
        images, labels = zip(*(sample_input() for _ in range(batch_size)), strict=True)
        loss = compute_loss(network(compute_features(images)), torch.from_numpy(np.stack(labels)))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 3)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if step % 250 == 0 or step == step_count:
            print(f"step {step}: loss {np.mean(losses[-250:]):.4f}, {time.process_time():.0f} CPU s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=STEP_COUNTS)
    parser.add_argument("data_directory", type=Path, help="the directory of lizard/ and other-organs/")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--resume", action="store_true", help="start from the network's shipped weights")
    parser.add_argument("--out", type=Path, default=get_resource_directory("weights") / "quality")
    arguments = parser.parse_args()
    step_count = arguments.steps or STEP_COUNTS[arguments.network]

    torch.manual_seed(0)
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    rng = np.random.default_rng(int(arguments.resume))
    tissue = CropSampler(read_tissue_images(arguments.data_directory, "train"), rng)
    network: InputClassifier | ArtifactSegmenter
    if arguments.network == "classifier":
        images = [TissueImage(name, "photographs", read_sample_image(name), 1) for name in PHOTOGRAPHS["train"]]
        photographs = CropSampler(images, rng)
        network = build_network(InputClassifier, arguments.resume)
        train_network(
            network, lambda: sample_classifier_input(tissue, photographs), compute_classifier_loss, step_count, 32
        )
    else:
        network = build_network(ArtifactSegmenter, arguments.resume)
        train_network(network, lambda: sample_segmenter_input(tissue), cross_entropy, step_count, 16)
    state_dict = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
    arguments.out.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(state_dict, arguments.out / network.FILE_NAME)


if __name__ == "__main__":
    main()
