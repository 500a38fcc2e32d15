"""Finding names: normalizing them, splitting lists of them, and telling them from other column names."""

import re
from collections.abc import Collection
from functools import cache
from pathlib import Path

from hilum.data.columns import COLUMN_ALIASES
from hilum.io.tables import normalize_name
from hilum.labeler.vocabulary import load_vocabulary
from hilum.tasks.common.normal_labels import NORMAL_KEYS
from hilum.utils.errors import Refusal

ABNORMAL_KEYS = {
    "abnormal", "abnormality", "anomalous", "anomaly", "positive", "disease", "diseased", "sick", "pathology",
    "pathological", "pathologic", "notnormal", "finding", "findings",
}  # fmt: skip
CORNER_KEYS = ("xmin", "ymin", "xmax", "ymax")
_SYNONYMS = {"infiltrate": "infiltration", "pleuraleffusion": "effusion"}  # to NIH's label names
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?(u?id|number|no|index|accession|fold|site|follow-up)\W*)|.*[a-z]U?I[Dd]|.*#")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*")
_METADATA_WORDS = {
    # The patient.
    "male", "female", "man", "woman", "men", "women", "sex", "gender", "age", "adult", "child", "pediatric",
    "paediatric", "elderly", "pregnant", "smoker", "smoking", "smokes", "race", "ethnicity", "hispanic", "inpatient",
    "outpatient", "icu", "ed", "emergency", "admitted", "admission", "deceased", "died", "dead", "death", "alive",
    "mortality", "insured", "consent", "consented",
    # The acquisition.
    "portable", "mobile", "bedside", "supine", "erect", "upright", "prone", "ap", "pa", "lateral", "frontal", "view",
    "projection", "position", "left", "right", "side", "laterality", "contrast", "scanner", "vendor", "manufacturer",
    "modality", "protocol", "hospital", "center", "centre", "institution", "external", "internal", "screening",
    "baseline", "followup", "follow", "prior", "repeat", "visit", "batch", "cohort", "group", "year", "month", "day",
    "date",
    # The bookkeeping.
    "exclude", "excluded", "exclusion", "include", "included", "inclusion", "ignore", "ignored", "skip", "skipped",
    "drop", "dropped", "keep", "use", "used", "usable", "unusable", "remove", "removed", "delete", "deleted", "discard",
    "discarded", "reject", "rejected", "accept", "accepted", "approved", "eligible", "select", "selected", "review",
    "reviewed", "check", "checked", "verified", "validated", "confirmed", "done", "complete", "completed", "finished",
    "labeled", "labelled", "annotated", "flag", "flagged", "qc", "qa", "quality", "readable", "unreadable", "duplicate",
    "train", "training", "test", "testing", "val", "valid", "validation", "holdout", "split", "anonymized",
    "anonymised", "deidentified", "downloaded", "exported", "available", "missing", "report", "comment", "comments",
    "note", "notes", "consensus", "agree", "agreement", "reader", "unfamiliar", "urgent", "priority", "unnamed", "omit",
    "omitted", "withdrawn", "withdrew", "withdrawal", "outlier", "outliers", "blurry", "blurred", "blur", "rotated",
    "underexposed", "overexposed", "corrupt", "corrupted", "invalid", "ineligible", "pending", "audited",
}  # fmt: skip
_FILLER_WORDS = {
    "is", "was", "has", "had", "be", "to", "for", "from", "in", "of", "by", "not", "non", "do", "needs", "current",
    "former", "ex", "ever", "never", "second", "double", "up", "y", "n", "yes", "no", "ok", "good", "bad", "poor",
    "low", "high", "pass", "passed", "fail", "failed", "over", "under", "set", "image", "scan", "film", "study", "exam",
    "case", "patient", "row", "analysis", "status", "given", "radiologist", "history", "hx", "er",
}  # fmt: skip
_SEX_INDICATOR = re.compile(r"(?i:is|sex|gender)[\W_]*[FMfm]")
_ATTRIBUTION = re.compile(r"[\W_]by[\W_].*", re.IGNORECASE)  # as in "Checked by RK"
_SEPARATOR = re.compile(r"[/,;+&\\\r\n]|\sand\s")
_LIST_LITERAL = re.compile(r"""\[\s*(['"].*['"])?\s*\]""", re.DOTALL)


def normalize_finding_name(name: str) -> str:
    """Return a key that is equal for all spellings of one finding."""
    key = normalize_name(name)
    return _SYNONYMS.get(key, key)


def is_finding_column(name: str) -> bool:
    """Return whether a column could be a finding, from its name alone."""
    has_role = name in COLUMN_ALIASES or normalize_name(name) in {*NORMAL_KEYS, *CORNER_KEYS, ""}
    return not (has_role or _IDENTIFIER.fullmatch(name) or is_metadata_column(name))


def is_metadata_column(name: str) -> bool:
    """Return whether a column's name describes only the patient, the acquisition or the table's bookkeeping.

    One other word makes it a finding: `Left` is metadata, and `Left effusion` is not.
    """
    if _SEX_INDICATOR.fullmatch(name):
        return True
    words = {word.casefold() for word in _WORD.findall(_ATTRIBUTION.sub("", name))} - _FILLER_WORDS
    return bool(words) and words <= _METADATA_WORDS


def split_findings(path: Path, cells: Collection[str], single_keys: Collection[str]) -> dict[str, list[str]]:
    """Return the findings that each of the distinct `cells` lists.

    `|` always separates findings. Another separator does if every part also occurs alone in the table, since it can
    be part of a name such as `Nodule/Mass`.

    Args:
        path: The table, for messages.
        cells: The distinct cells of its findings column.
        single_keys: The keys of names that are known to be one finding each.

    Raises:
        Refusal: A name could be one finding or several.
    """
    names_by_cell = {cell: _split_cell(cell) for cell in cells}
    names = dict.fromkeys(name for cell_names in names_by_cell.values() for name in cell_names)
    known_keys = {*map(normalize_finding_name, names), *single_keys}
    splittable_names = [name for name in names if normalize_finding_name(name) not in single_keys]
    parts_by_name = {name: _split_name(name, known_keys) for name in splittable_names}
    compounds = {name: parts for name, parts in parts_by_name.items() if len(parts) > 1}
    # A part that leads one name and follows in another is a list item, unlike a qualifier such as "left".
    leading_keys = {normalize_finding_name(parts[0]) for parts in compounds.values()}
    trailing_keys = {normalize_finding_name(part) for parts in compounds.values() for part in parts[1:]}
    item_keys = leading_keys & trailing_keys
    has_bars = any(len(cell_names) > 1 for cell_names in names_by_cell.values())

    replacements = {}
    for name, parts in compounds.items():
        keys = set(map(normalize_finding_name, parts))
        if keys <= known_keys and _SEPARATOR.search(name) and not has_bars:
            replacements[name] = parts
        elif keys & (known_keys | item_keys) or (not has_bars and _is_probable_list(name, keys)):
            raise Refusal(
                f"{path}: {name!r} looks like several findings. Join an image's findings with |; or, if it is one "
                "finding, name it in --findings."
            )
    return {
        cell: [part for name in cell_names for part in replacements.get(name, [name])]
        for cell, cell_names in names_by_cell.items()
    }


def _is_probable_list(name: str, part_keys: set[str]) -> bool:
    """Return whether a name is a list although none of its parts occurs alone. A slash joins alternatives instead."""
    separators = set(_SEPARATOR.findall(name)) - {"/"}
    if separators & {";", "\n"}:
        return True
    return bool(separators) and len(part_keys & _load_vocabulary_keys()) > 1


@cache
def _load_vocabulary_keys() -> set[str]:
    vocabulary = load_vocabulary()
    return {normalize_finding_name(finding.name) for finding in (*vocabulary.findings, *vocabulary.others)}


def list_candidate_keys(cell: str) -> set[str]:
    """Return the keys of the names in a cell, both whole and split at every possible separator."""
    names = _split_cell(cell)
    parts = [part for name in names for part in _SEPARATOR.split(name)]
    return set(map(normalize_finding_name, [*names, *parts])) - {""}


def _split_cell(cell: str) -> list[str]:
    if _LIST_LITERAL.fullmatch(cell):  # pandas saves a list as ['Effusion', 'Mass']
        names = [quoted[1:-1] for quoted in re.findall(r"""'[^']*'|"[^"]*\"""", cell)]
    else:
        names = cell.split("|")
    return [name.strip() for name in names if normalize_name(name) or name.strip() in ("-", "?")]


def _split_name(name: str, known_keys: Collection[str]) -> list[str]:
    if name.casefold() in ("n/a", "#n/a"):
        return [name]
    parts = [part.strip() for part in _SEPARATOR.split(name) if normalize_name(part)]
    words = name.split()
    is_space_separated = len(parts) == 1 and all(normalize_finding_name(word) in known_keys for word in words)
    return words if is_space_separated else parts
