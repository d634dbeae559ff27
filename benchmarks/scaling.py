"""The time and peak memory of whole processes on small and large stacks: prediction, scoring and fine-tuning."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import (
    NUCENSUS,
    ROOT,
    create_argument_parser,
    format_table,
    measure_command,
    read_validation_patches,
    repeat_images,
    write_stack,
)

API_SCRIPT = "import sys, nucensus; nucensus.load('fast').predict_stack(sys.argv[1])"
FINETUNE_STEP_COUNT = 10


def format_stack_timings(images: np.ndarray, labels: np.ndarray, large_count: int, directory: Path) -> str:
    usage_by_label: dict[str, list] = {}
    for count in 1, large_count:
        case_directory = directory / str(count)
        stack_path = write_stack(case_directory / "input" / "stack.mha", images, count)
        np.save(labels_path := case_directory / "labels.npy", repeat_images(labels, count))
        entry_options = "--input", stack_path.parent, "--output", case_directory / "entry", "--tta", "1"
        predict_command = *NUCENSUS, "predict", stack_path, "--weights", "fast", "-o"
        commands = {
            "`process.py`": (sys.executable, ROOT / "process.py", *entry_options, "--weights", "fast"),
            "`nucensus predict`": (*predict_command, case_directory / "single"),
            "the same, an ensemble of two": (*predict_command, case_directory / "ensemble", "--weights", "fast"),
            "`Model.predict_stack`": (sys.executable, "-c", API_SCRIPT, stack_path),
            "`nucensus evaluate`": (*NUCENSUS, "evaluate", labels_path, case_directory / "entry"),
        }
        for label, command in commands.items():
            usage_by_label.setdefault(label, []).append(measure_command(*command))
    rows = [[label, *usages] for label, usages in usage_by_label.items()]
    return format_table(["with `fast`", "1 patch", f"{large_count:,} patches"], rows)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--patches", type=int, default=400, help="the length of the large stack")
    options = parser.parse_args()
    patches = read_validation_patches(options.data)
    images, labels = np.stack([patch.image for patch in patches]), np.stack([patch.labels for patch in patches])
    with TemporaryDirectory() as name:
        directory = Path(name)
        print(format_stack_timings(images, labels, options.patches, directory), flush=True)

        (dataset_directory := directory / "dataset").mkdir()
        np.save(dataset_directory / "images.npy", images[::16])
        np.save(dataset_directory / "labels.npy", labels[::16].astype(np.uint16))
        train_options = "--data", dataset_directory, "-o", directory / "run", "--steps", str(FINETUNE_STEP_COUNT)
        usage = measure_command(*NUCENSUS, "train", "finetune", *train_options)
        print(f"`nucensus train finetune`, {FINETUNE_STEP_COUNT} steps on {len(images[::16])} patches: {usage}\n")


if __name__ == "__main__":
    main()
