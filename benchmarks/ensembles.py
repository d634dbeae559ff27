"""The scores and times of models and ensembles on `valid`, and the best ensemble compared with the best model."""

import json
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import NUCENSUS, create_argument_parser, format_table, read_validation_patches, time_call

import nucensus
from nucensus.runtime.allocator import configure_allocator

METRICS = {"pq": "PQ", "mpq_plus": "mPQ+", "r2": "R²"}


def run_json_command(*arguments: str | Path) -> dict:
    return json.loads(subprocess.run([*NUCENSUS, *arguments, "--json"], check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = create_argument_parser(__doc__)
    candidates = ["accurate", "fast", "accurate+fast"]
    parser.add_argument("candidates", nargs="*", default=candidates, help="models, joined by + for an ensemble")
    options = parser.parse_args()
    configure_allocator()
    patches = read_validation_patches(options.data)
    images = np.stack([patch.image for patch in patches])

    with TemporaryDirectory() as name:
        (truth_directory := Path(name, "truth")).mkdir()
        np.save(truth_path := truth_directory / "labels.npy", np.stack([patch.labels for patch in patches]))
        patch_names = [f"{patch.source}-{index:04d}" for index, patch in enumerate(patches)]
        (truth_directory / "patch_info.csv").write_text("\n".join(["patch_info", *patch_names]))

        paths, scores, rows = {}, {}, []
        for index, candidate in enumerate(options.candidates):
            model = nucensus.load(candidate.split("+"))
            paths[candidate] = path = Path(name, f"{index}.npy")
            seconds = time_call(lambda model=model, path=path: np.save(path, model.predict_stack(images)[0]))
            scores[candidate] = run_json_command("evaluate", truth_path, path)
            cells = [f"{scores[candidate][key]:.4f}" for key in METRICS]
            rows.append([f"`{candidate}`", *cells, f"{1000 * seconds / len(images):.0f}"])
        print(format_table(["weights", *METRICS.values(), "ms a patch"], rows))

        ranking = sorted(scores, key=lambda candidate: -scores[candidate]["mpq_plus"])
        best_model = next(candidate for candidate in ranking if "+" not in candidate)
        best_ensemble = next(candidate for candidate in ranking if "+" in candidate)
        comparison = run_json_command("compare", truth_path, paths[best_model], paths[best_ensemble])
    rows = [
        [
            label,
            "{difference:+.4f}".format(**comparison[key]),
            "{ci_lower:+.4f} to {ci_upper:+.4f}".format(**comparison[key]),
        ]
        for key, label in METRICS.items()
    ]
    print(format_table(["metric", f"`{best_ensemble}` minus `{best_model}`", "95% interval"], rows))


if __name__ == "__main__":
    main()
