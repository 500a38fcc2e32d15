"""A report's notes on a backbone's licence, and on scored images that it may have been pretrained on."""

import re
from collections.abc import Iterable
from pathlib import Path

from hilum.data.cohort import Cohort
from hilum.inference.model_config import BackboneConfig

_NON_COMMERCIAL_LICENCE = re.compile(r"\bnc\b|non.?commercial|msrla|research", re.IGNORECASE)
# How each public dataset names its files, directories or patients.
DATASET_NAME_PATTERNS = {
    "NIH ChestX-ray14": r"\b000\d{5}_\d{3}\.",
    "CheXpert": r"patient\d{5}[/_]study\d+[/_]view\d",
    "MIMIC-CXR": r"\b[0-9a-f]{8}(-[0-9a-f]{8}){4}\b",
    "TCGA": r"TCGA-[0-9A-Z]{2}-[0-9A-Z]{4}",
    "CPTAC": r"C3[LN]-\d{5}",
    "GTEx": r"GTEX-[0-9A-Z]{4,5}",
    "Kermany OCT": r"\b(CNV|DME|DRUSEN|NORMAL)-\d+-\d+\.",
    "EyePACS": r"/\d+_(left|right)\.jpe?g",
}


def get_backbone_notes(backbones: Iterable[BackboneConfig | None], cohort: Cohort) -> list[str]:
    """Return the notes on these backbones and their auxiliaries, for the scored rows. They name no file or patient."""
    notes = []
    for main_backbone in filter(None, backbones):
        for backbone in main_backbone, *main_backbone.auxiliaries:
            if _NON_COMMERCIAL_LICENCE.search(backbone.licence):
                notes.append(
                    f"The backbone {backbone.name} has a non-commercial licence ({backbone.licence}). "
                    "This model holds its weights, so read those terms before you use or share it."
                )
            notes += _get_overlap_notes(backbone, cohort)
    return list(dict.fromkeys(notes))


def _get_overlap_notes(backbone: BackboneConfig, cohort: Cohort) -> list[str]:
    datasets = [dataset for dataset in backbone.pretraining_datasets if dataset in DATASET_NAME_PATTERNS]
    if not datasets:
        return []
    paths = [source.content.as_posix() if isinstance(source.content, Path) else "" for source in cohort.sources]
    patients = cohort.rows["patient"] if "patient" in cohort.rows else [""] * len(paths)
    texts = [f"/{path} {patient}" for path, patient in zip(paths, patients, strict=True)]
    notes = []
    for dataset in datasets:
        match_count = sum(bool(re.search(DATASET_NAME_PATTERNS[dataset], text)) for text in texts)
        if match_count:
            notes.append(
                f"The backbone {backbone.name} was pretrained on {dataset}, and {match_count:,} of the {len(texts):,} "
                "scored images have that dataset's names. It may have seen them, so these metrics may be optimistic."
            )
    return notes
