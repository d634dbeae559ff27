"""The methods paragraph for a paper, written from the records of the results."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from nucensus.formats.lizard import COHORTS, get_cohort
from nucensus.resources import SHIPPED_MODELS
from nucensus.results.records import ResultRecord

_REFERENCES = {
    "hovernet": "Graham S, Vu QD, Raza SEA, et al. HoVer-Net: Simultaneous segmentation and classification of nuclei "
    "in multi-tissue histology images. Medical Image Analysis 58, 101563 (2019).",
    "convnext": "Liu Z, Mao H, Wu C-Y, et al. A ConvNet for the 2020s. arXiv:2201.03545 (2022).",
    "lizard": "Graham S, et al. Lizard: A large-scale dataset for colonic nuclear instance segmentation and "
    "classification. ICCV Workshops (2021).",
    "monuseg": "Kumar N, et al. A multi-organ nucleus segmentation challenge. "
    "IEEE Transactions on Medical Imaging (2020).",
    "brca": "Abousamra S, et al. Multi-class cell detection using spatial context representation. ICCV (2021).",
    "conic": "Graham S, Vu QD, Jahanifar M, et al. CoNIC Challenge: Pushing the frontiers of nuclear detection, "
    "segmentation, classification and counting. Medical Image Analysis 92, 103047 (2024).",
}
_DATASET_TITLES = {"lizard": "Lizard", "monuseg": "MoNuSeg", "brca": "BRCA-M2C"}


class MethodsText:
    """``paragraphs`` has one paragraph for each model and its settings, and cites ``references`` by number."""

    def __init__(self, records: Iterable[ResultRecord]) -> None:
        self.references: list[str] = []
        groups = defaultdict(list)
        for record in records:
            groups[record.model_digest, record.made_from.tta, record.format_version].append(record)
        self.paragraphs = [
            self._describe_model(group) + " " + self._describe_inputs(group) for group in groups.values()
        ]

    def _cite(self, key: str) -> str:
        if _REFERENCES[key] not in self.references:
            self.references.append(_REFERENCES[key])
        return f"[{self.references.index(_REFERENCES[key]) + 1}]"

    def _describe_model(self, records: Sequence[ResultRecord]) -> str:
        record = records[0]
        versions = _join_words(sorted({record.nucensus for record in records}))
        names = [Path(member.name).name for member in record.members]
        model = f"an ensemble of the models {_join_words(names)}" if len(names) > 1 else f"the model {record.weights}"
        sentences = [
            f"Nuclei were segmented and classified ({_join_words(record.class_names)}) with Nucensus {versions}, "
            f"using {model} (digest {record.model_digest}).",
            f"As in HoVer-Net {self._cite('hovernet')}, a convolutional network predicts nucleus, distance and class "
            f"maps at {record.model.get('mpp', record.mpp)} µm per pixel, and a watershed separates the nuclei.",
        ]
        if len(names) == 1 and "convnext" in f"{record.model.get('architecture')} {record.model.get('options')}":
            sentences.append(f"The network has a ConvNeXt encoder {self._cite('convnext')}.")
        trained_on = [str(name) for name in record.model.get("trained_on") or ()]
        is_shipped = all(member.name in SHIPPED_MODELS for member in record.members)
        dataset_keys = ["lizard"] * (is_shipped or any(get_cohort(name) in COHORTS for name in trained_on))
        if is_shipped and any(name.startswith("TCGA-") for name in trained_on):
            dataset_keys += ["monuseg", "brca"]
        if dataset_keys:
            datasets = [f"{_DATASET_TITLES[key]} {self._cite(key)}" for key in dataset_keys]
            sentences.append(f"The training data {'came from' if is_shipped else 'included'} {_join_words(datasets)}.")
        if record.made_from.tta > 1:
            sentences.append(f"Predictions were averaged over {record.made_from.tta} flipped and transposed views.")
        if overrides := record.made_from.postprocessing:
            settings = [f"{key} = {value}" for key, value in overrides.items()]
            sentences.append(f"Post-processing used {_join_words(settings)}.")
        if precisions := sorted({record.provenance.precision for record in records if record.provenance}):
            sentences.append(f"The network ran in {_join_words(precisions)} precision.")
        return " ".join(sentences)

    def _describe_inputs(self, records: Sequence[ResultRecord]) -> str:
        images = [record for record in records if record.kind != "stack"]
        sentences = []
        if images:
            sizes = [f"{function(record.mpp for record in images):.3g}" for function in (min, max)]
            noun = "image" if len(images) == 1 else "images"
            sentences.append(
                f"Densities refer to the tissue area of {len(images):,} {noun} at "
                f"{' to '.join(dict.fromkeys(sizes))} µm per pixel."
            )
            if images[0].format_version > 1:
                sentences.append("Glass, pen, bubble rims and blurred tissue were excluded from counts and areas.")
        for count, text in (
            (sum(record.mpp_source == "assumed" for record in images), "The pixel size was assumed for {} of them."),
            (
                sum(bool(record.made_from.region) for record in images),
                "Analysis was limited to a region in {} of them.",
            ),
            (
                sum(not record.made_from.run_qc for record in records),
                "Input quality control was skipped for {} inputs.",
            ),
        ):
            if count:
                sentences.append(text.format(count))
        if len(images) < len(records):
            sentences.append(
                "In stacks of patches, nuclei were counted in the central 224 x 224 pixels, as in the CoNIC "
                f"challenge {self._cite('conic')}."
            )
        return " ".join(sentences)


def _join_words(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else words[0]
