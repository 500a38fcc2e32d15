"""The tables, figures and text that `compare` writes beside metrics.json."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hilum.api.study.cohort_summary import CohortSummary
from hilum.api.study.figures import PlottedModel, write_figures
from hilum.api.study.methods import describe_comparison
from hilum.api.study.output_names import StudyFiles
from hilum.api.study.result_tables import RESULT_COLUMNS, Row, format_result_rows, write_rows
from hilum.api.study.scored_cases import ScoredCases
from hilum.metrics.bootstrap import macro_average
from hilum.metrics.outcomes import OUTCOME_COUNT_NAMES
from hilum.metrics.statistic import Statistic
from hilum.tasks.base import Metrics

POOLED_SPLIT = "cross-validation"
_DECISION_COUNT_NAMES = OUTCOME_COUNT_NAMES[2:]


class ComparisonStudyOptions(NamedTuple):
    """The names of the tables, the level, and the internal rows and any external ones."""

    files: StudyFiles
    level: str
    cohorts: Sequence[CohortSummary]


class MeasuredCases(NamedTuple):
    """Cases, and their `ScoredCases.compute_metrics`."""

    cases: ScoredCases
    statistics: Metrics


def write_comparison_study(
    directory: Path,
    options: ComparisonStudyOptions,
    metrics: Mapping[str, Any],
    pooled: Sequence[MeasuredCases],
    external: Sequence[Sequence[MeasuredCases]],
) -> dict[str, Any]:
    """Write the tables and the figures, and return the values for the templates in study.html.

    Args:
        directory: Where the files are written.
        options: The names, the level and the cohorts.
        metrics: The content of metrics.json.
        pooled: Each trial's held-out scores.
        external: Each trial's scores of the external site, by fold. It is empty without such a site.
    """
    names = [trial["name"] for trial in metrics["variants"]]
    models, rows = [], []
    for name, (cases, statistics) in zip(names, pooled, strict=True):
        results = cases.collect_results(statistics)
        models.append(PlottedModel(name if len(names) > 1 else "", cases, results))
        # Each fold has its own threshold, and the metrics hold only the first row's.
        results = {key: value for key, value in results.items() if key[1] != "threshold"}
        rows += [row | {"variant": name, "rows": "pooled"} for row in format_result_rows(cases, results)]
    for name, folds in zip(names, external, strict=False):
        rows += [row | {"variant": name, "rows": "external"} for row in _format_mean_rows(folds)]
    write_rows(directory / options.files.results, ["variant", "rows", *RESULT_COLUMNS], rows)

    internal_cohort, *external_cohorts = options.cohorts
    internal_cohort.write_table(directory / options.files.cohort, *external_cohorts)
    write_figures(directory, models, internal_cohort.get_flow_steps(POOLED_SPLIT, pooled[0].cases))
    methods = describe_comparison(pooled[0].cases, metrics)
    return {"methods": methods, "files": options.files, "level_rows": [], "differences": None}


def get_case_folds(cases: ScoredCases, fold_indices: np.ndarray) -> np.ndarray:
    """Convert the (N,) fold of each image to the (C,) fold of each case. No fold divides a patient."""
    if cases.row_cases is None:
        return fold_indices
    is_kept = cases.row_cases >= 0
    return fold_indices[is_kept][np.unique(cases.row_cases[is_kept], return_index=True)[1]]


def _format_mean_rows(folds: Sequence[MeasuredCases]) -> list[Row]:
    """Average each statistic over the folds' models. Their decisions differ, so those are not counted."""
    fold_results = [cases.collect_results(statistics) for cases, statistics in folds]
    means = {
        key: macro_average([results[key] for results in fold_results])
        for key, value in fold_results[0].items()
        if isinstance(value, Statistic)
    }
    return [row | dict.fromkeys(_DECISION_COUNT_NAMES) for row in format_result_rows(folds[0].cases, means)]
