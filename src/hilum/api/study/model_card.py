"""model/README.md: a model card in the Hugging Face layout. It holds only counts, metrics and settings."""

import json
import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from hilum.api.study.cohort_summary import CohortSummary
from hilum.api.study.figures import format_estimate
from hilum.api.study.methods import Methods
from hilum.inference.model_config import ModelConfig
from hilum.outputs.display_result import ResultType
from hilum.tasks.registry import get_task
from hilum.utils.atomic_write import write_bytes

_TEMPLATE_PATH = Path(__file__).with_name("model_card.md.jinja")
_MARKDOWN_CHARACTER = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
_TIMM_NAME = re.compile(r"\w+\.\w+")
_CARD_METRICS = {
    "auc": "AUC",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "iou": "IoU",
    "dice": "Dice",
}


def write_model_card(
    path: Path,
    config: ModelConfig,
    cohort: CohortSummary | None,
    *,
    metrics: Mapping[str, Any] | None = None,
    result_rows: Sequence[Mapping[str, Any]] = (),
    threshold_rows: Sequence[Mapping[str, Any]] = (),
    methods: Methods | None = None,
) -> None:
    """Write the card of a trained or a recalibrated model.

    Args:
        path: Where the card is written.
        config: The model.
        cohort: The rows that it was trained or recalibrated on, if this command read any.
        metrics: The content of metrics.json. None for a recalibrated model, which has not been evaluated.
        result_rows: The rows of results.csv that cover all cases.
        threshold_rows: The rows of thresholds.csv.
        methods: The report's methods paragraph.
    """
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_escape_value)
    environment.filters["estimate"] = format_estimate
    estimates: dict[str, dict[str, Any]] = {}
    for row in result_rows:
        estimates.setdefault(row["class"], {})[row["metric"]] = row
    overall = {
        name: row for name, row in estimates.pop("", {}).items() if name.startswith(("mean.", "overall.", "pixels."))
    }
    metric_titles = {
        name: title for name, title in _CARD_METRICS.items() if any(name in entry for entry in estimates.values())
    }
    body = environment.from_string(_TEMPLATE_PATH.read_text("utf-8")).render(
        config=config,
        version=version("hilum"),
        cohort=cohort,
        metrics=metrics,
        overall=overall,
        estimates=estimates,
        metric_titles=metric_titles,
        threshold_rows=threshold_rows,
        methods=methods,
    )
    text = f"---\n{_format_metadata(config, overall, metrics)}---\n\n{body}\n"
    write_bytes(path, text.encode(errors="backslashreplace"))


def _format_metadata(config: ModelConfig, overall: Mapping[str, Any], metrics: Mapping[str, Any] | None) -> str:
    """Return the YAML header. Its values are JSON, which YAML includes. The licence is the owner's to choose."""
    task = get_task(config.task)
    pipeline = "image-segmentation" if task.result_type is ResultType.SEGMENTATION else "image-classification"
    metadata: dict[str, Any] = {
        "library_name": "hilum",
        "pipeline_tag": pipeline,
        "tags": ["hilum", "medical", config.task],
    }
    if config.backbone and _TIMM_NAME.fullmatch(config.backbone.name):
        metadata["base_model"] = f"timm/{config.backbone.name}"
    if metrics:
        _, estimates = task.create_evaluator().summarize_metrics(metrics)
        named_values = {name: row["value"] for name, row in (overall or estimates).items()}
        result = {
            "task": {"type": pipeline},
            "dataset": {"type": "private", "name": f"{metrics['rows']} rows"},
            "metrics": [{"type": name, "value": value} for name, value in named_values.items() if value is not None],
        }
        metadata["model-index"] = [{"name": f"hilum {config.task}", "results": [result]}]
    return "".join(f"{key}: {json.dumps(value)}\n" for key, value in metadata.items())


def _escape_value(value: object) -> str:
    """Format a template's value as literal Markdown text on one line."""
    if value is None:
        return "-"
    return _MARKDOWN_CHARACTER.sub(r"\\\g<0>", " ".join(str(value).split()))
