"""Printing the main metrics of an evaluation or a comparison to the terminal."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hilum.cli.app import exit_on_failures
from hilum.utils.errors import format_count

if TYPE_CHECKING:
    from hilum.api.calibrate import CalibratedModel
    from hilum.api.common.scoring import Evaluation
    from hilum.api.cross_validation.report import Comparison


def format_estimate(estimate: Mapping[str, Any]) -> str:
    """Format a value with its confidence interval, such as `0.812 (0.790 to 0.833)`."""
    if estimate["value"] is None:
        return "-"
    if estimate["low"] is None:
        return f"{estimate['value']:.3f} (no interval)"
    return f"{estimate['value']:.3f} ({estimate['low']:.3f} to {estimate['high']:.3f})"


def print_evaluation(evaluation: Evaluation) -> None:
    """Print the main metrics and the notes, and exit with status 1 if any image failed."""
    metrics = evaluation.metrics
    title, estimates = evaluation.summarize_metrics()
    name_width = max(map(len, estimates), default=0)
    if metrics.get("chance_warning"):  # the runs of earlier releases lack the key
        print(metrics["chance_warning"])
    print(f"{title} (95% interval) on {metrics['rows']} rows: {_format_counts(metrics)}")
    for name, estimate in estimates.items():
        print(f"  {name:<{name_width}}  {format_estimate(estimate)}")
    if "against" in metrics:
        differences = metrics["against"]["differences"]
        name_width = max(map(len, differences), default=0)
        print("Difference from the model of --against (paired 95% interval)")
        for name, entry in differences.items():
            print(f"  {name.replace('_', ' '):<{name_width}}  {format_estimate(entry['difference'])}")
    _print_notes_and_finish(evaluation.folder, metrics)


def print_calibration(model: CalibratedModel, output_directory: Path) -> None:
    """Print each threshold with its rates and the model's notes, and exit with status 1 if any image failed."""
    if model.threshold_rows:
        print("Thresholds, with their rates on the rows that selected them, which are optimistic")
    name_width = max((len(row["class"]) for row in model.threshold_rows), default=0)
    for row in model.threshold_rows:
        rates = [f"{name} {row[name]:.3f}" for name in ("sensitivity", "specificity", "ppv") if row[name] is not None]
        print(f"  {row['class']:<{name_width}}  {row['threshold']:.4f}  {', '.join(rates)}")
    for note in model.config.notes:
        print(note)
    print(f"Model: {output_directory / 'model'}")
    exit_on_failures(len(model.failures), output_directory / "failures.csv")


def print_comparison(comparison: Comparison) -> None:
    """Print each trial's main metric and the notes, and exit with status 1 if any image failed."""
    metrics = comparison.metrics
    _print_trials(metrics, "pooled", counts=metrics)
    if "external" in metrics:
        _print_trials(metrics, "external", counts=metrics["external"])
    _print_notes_and_finish(comparison.folder, metrics)


def _print_trials(metrics: Mapping[str, Any], section: str, counts: Mapping[str, Any]) -> None:
    main_metric = metrics["main"]
    name_width = max(len(trial["name"]) for trial in metrics["variants"])
    print(f"{main_metric} (95% interval), {section}: {_format_counts(counts)}")
    for trial in metrics["variants"]:
        entry = trial[section]
        line = f"  {trial['name']:<{name_width}}  {format_estimate(entry['figures'][main_metric])}"
        if "verdict" in entry:
            line += f"  difference {format_estimate(entry['difference'][main_metric])}: {entry['verdict']}"
        print(line)


def _format_counts(counts: Mapping[str, Any]) -> str:
    text = f"{format_count(counts['images'], 'image')}, {format_count(counts['patients'], 'patient')}"
    return f"{text}, scored by {counts['level']}" if "level" in counts else text


def _print_notes_and_finish(output_directory: Path, metrics: Mapping[str, Any]) -> None:
    for note in metrics["notes"]:
        if note != metrics.get("chance_warning"):
            print(note)
    print(f"Report: {output_directory / 'report.html'}")
    exit_on_failures(metrics["failed"], output_directory / "failures.csv")
