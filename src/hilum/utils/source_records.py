"""Small private files in which a command records where its inputs were, so that `hilum review` can find them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hilum.utils.atomic_write import write_bytes

PREDICT_RECORD = ".hilum.sources.json"  # in a results directory: the model, and how the images were read


def get_label_record_name(labels_path: Path) -> str:
    """Return the name of the file, beside a table of labels, that records its reports and how they were read."""
    return f".hilum.{labels_path.stem}.sources.json"


def write_source_record(path: Path, record: Mapping[str, Any]) -> None:
    """Write `record` atomically. Paths become text."""
    write_bytes(path, json.dumps(record, indent=2, default=str).encode())


def read_source_record(path: Path) -> dict[str, Any]:
    """Return a record, which is empty if the file is missing or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
