"""The pipeline on a stack against its own networks, the challenge baseline and the peers' networks, in one run."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from common import (
    NUCENSUS,
    create_argument_parser,
    format_table,
    measure_command,
    read_validation_patches,
    repeat_images,
    shuffle_images,
    time_interleaved,
    write_stack,
)
from instanseg.utils.models.InstanSeg_UNet import InstanSeg_UNet
from segmentation_models_pytorch import Unet
from stages import time_stack
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from nucensus import networks
from nucensus.formats.checkpoints import load_checkpoint
from nucensus.jobs import baseline_conversion
from nucensus.postprocessing.segmentation import segment_maps
from nucensus.resources import SHIPPED_MODELS
from nucensus.runtime.allocator import configure_allocator
from nucensus.runtime.devices import is_x86
from nucensus.runtime.engine import Engine, load_engine
from nucensus.runtime.threads import map_in_threads

PEERS: dict[str, Callable[[], nn.Module]] = {
    "stand-in for HoVer-NeXt": lambda: Unet("tu-convnextv2_tiny", encoder_weights=None, classes=13),
    "InstanSeg": lambda: InstanSeg_UNet(3, [[2, 2, 1]], layers=[256, 128, 64, 32], norm="BATCH"),
}
ROUND_GFLOP_PER_THREAD = 80
"""The work of one case in one round, which takes a CPU core about a second."""


class Case(NamedTuple):
    label: str
    precision: str
    gflop: float
    patch_count: int
    run: Callable[[], object]


def count_gflop(network: nn.Module) -> float:
    with FlopCounterMode(display=False) as counter:
        network.eval()(torch.zeros(1, 3, 256, 256))
    return counter.get_total_flops() / 1e9


def select_patch_count(gflop: float, *, on_gpu: bool) -> int:
    """Return a number of patches that divides into whole batches for every thread."""
    if on_gpu:
        return 64 * max(1, round(800 / gflop))
    per_thread = 1 if gflop > ROUND_GFLOP_PER_THREAD else 4 * max(1, round(ROUND_GFLOP_PER_THREAD / gflop / 4))
    return per_thread * torch.get_num_threads()


def create_forward_passes(
    network: nn.Module, device: torch.device, dtype: torch.dtype, batch: np.ndarray, patch_count: int
) -> Callable[[], None]:
    """Return a function that runs only ``network``, on the threads that the pipeline would use."""
    image = torch.from_numpy(batch).permute(0, 3, 1, 2).to(device, dtype) / 255

    @torch.inference_mode()
    def run_pass(_: int) -> None:
        network(image)

    def run_passes() -> None:
        list((map if image.is_cuda else map_in_threads)(run_pass, range(patch_count // len(image))))
        if image.is_cuda:
            torch.cuda.synchronize()

    return run_passes


def create_own_cases(images: np.ndarray, directory: Path) -> list[Case]:
    cases = []

    def add_pipeline(name: str, engine: Engine, gflop: float) -> int:
        count = select_patch_count(gflop, on_gpu=engine.on_gpu)
        stack_path = write_stack(directory / f"{count}.mha", images, count)
        cases.append(Case(f"{name}, pipeline", engine.precision, gflop, count, partial(time_stack, engine, stack_path)))
        return count

    gflops = {name: count_gflop(load_checkpoint(name).network) for name in SHIPPED_MODELS}
    for name, gflop in gflops.items():
        engine = load_engine(name)
        count = add_pipeline(f"`{name}`", engine, gflop)
        if name in ("accurate", "fast"):
            batch = repeat_images(images, engine.batch_size)
            run = create_forward_passes(engine.networks[0], engine.device, engine.dtype, batch, count)
            cases.append(Case(f"`{name}`, network", engine.precision, gflop, count, run))
            if is_x86(engine.device):
                add_pipeline(f"`{name}`", load_engine(name, precision="int8"), gflop)
    add_pipeline("`accurate` + `fast`", load_engine(["accurate", "fast"]), gflops["accurate"] + gflops["fast"])
    baseline = networks.build_network(baseline_conversion.BASELINE_SPEC)
    gflop = count_gflop(baseline)
    add_pipeline("`hovernet`", Engine(baseline_conversion.BASELINE_SPEC, baseline), gflop)
    return cases


def create_peer_cases(images: np.ndarray, engine: Engine) -> list[Case]:
    """Each peer runs in float32 and in the precision of ``engine``, at the faster of two batch sizes."""
    cases = []
    for name, create_network in PEERS.items():
        for precision in dict.fromkeys(["float32", engine.precision]):
            network, dtype = create_network(), getattr(torch, precision)
            gflop = count_gflop(network)
            count = select_patch_count(gflop, on_gpu=engine.on_gpu)
            network.to(engine.device, dtype, memory_format=torch.channels_last)
            runs = {
                size: create_forward_passes(network, engine.device, dtype, repeat_images(images, size), count)
                for size in (64 if engine.on_gpu else 1, engine.batch_size)
            }
            seconds = time_interleaved(runs, 2)
            cases.append(Case(f"{name}, network", precision, gflop, count, runs[min(runs, key=seconds.__getitem__)]))
    return cases


def format_rates(cases: list[Case]) -> str:
    for case in cases:
        case.run()
    seconds = time_interleaved({index: case.run for index, case in enumerate(cases)})
    rates = [case.patch_count / seconds[index] for index, case in enumerate(cases)]
    peer_rate = max(rate for case, rate in zip(cases, rates, strict=True) if case.label.startswith("stand-in"))
    rows = [
        [case.label, case.precision, f"{case.gflop:.1f}", f"{rate:.1f}", f"{rate / peer_rate:.2f}x"]
        for case, rate in zip(cases, rates, strict=True)
    ]
    return format_table(["what", "precision", "GFLOP a patch", "patches/s", "against the stand-in"], rows)


def format_other_timings(images: np.ndarray, engine: Engine) -> str:
    patch_maps = engine.predict_maps(images[:16])
    configs = {"`slope`": engine.spec.postprocessing, "`baseline`": baseline_conversion.BASELINE_SPEC.postprocessing}
    seconds = time_interleaved(
        {
            name: lambda config=config: [segment_maps(maps, config).build_label_map() for maps in patch_maps]
            for name, config in configs.items()
        }
    )
    rows = [
        [f"post-processing a patch, {name}", f"{1000 * seconds[name] / len(patch_maps):.2f} ms"] for name in configs
    ]
    commands = {"`nucensus --help`": (*NUCENSUS, "--help"), "`import timm`": (sys.executable, "-c", "import timm")}
    rows += [[label, f"{measure_command(*command).seconds:.2f} s"] for label, command in commands.items()]
    return format_table(["what", "time"], rows)


def main() -> None:
    images = shuffle_images(read_validation_patches(create_argument_parser(__doc__).parse_args().data))
    configure_allocator()
    engine = load_engine("fast")
    print(f"On {engine}; {torch.get_num_threads()} threads, PyTorch {torch.__version__}\n")
    with TemporaryDirectory() as directory:
        print(format_rates(create_own_cases(images, Path(directory)) + create_peer_cases(images, engine)), flush=True)
    print(format_other_timings(images, engine))


if __name__ == "__main__":
    main()
