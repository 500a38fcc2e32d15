"""The agreement between two readers, on the cases that both have answered."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from hilum.viewer.answers import Answer


def compute_kappa(first: Sequence[Hashable], second: Sequence[Hashable]) -> float | None:
    """Return Cohen's unweighted kappa of two readers' categories, or None if both used only one, the same."""
    case_count = len(first)
    second_counts = Counter(second)
    expected = sum(count * second_counts[category] for category, count in Counter(first).items())
    observed = case_count * sum(left == right for left, right in zip(first, second, strict=True))
    return None if expected == case_count**2 else (observed - expected) / (case_count**2 - expected)


def compare_readers(
    first: Mapping[str, Answer], second: Mapping[str, Answer], get_name: Callable[[str], str]
) -> dict[str, Any]:
    """Return the agreement on whole answers and on each class, and the cases on which the readers differ.

    Args:
        first: One reader's answers, by case key.
        second: The other reader's.
        get_name: Returns the image or report that a key stands for.
    """
    keys = [key for key in first if key in second]
    first_sets, second_sets = ([frozenset(answers[key]) for key in keys] for answers in (first, second))
    class_rows = []
    for name in sorted(set().union(*first_sets, *second_sets)):
        first_flags, second_flags = ([name in answer for answer in sets] for sets in (first_sets, second_sets))
        class_rows.append({"name": name, **_summarize_agreement(first_flags, second_flags)})
    return {
        "caseCount": len(keys),
        **_summarize_agreement(first_sets, second_sets),
        "classes": class_rows,
        "disagreements": [
            {"key": key, "name": get_name(key), "first": first[key], "second": second[key]}
            for key in keys
            if set(first[key]) != set(second[key])
        ],
    }


def _summarize_agreement(first: Sequence[Hashable], second: Sequence[Hashable]) -> dict[str, Any]:
    agreed_count = sum(left == right for left, right in zip(first, second, strict=True))
    return {"agreedCount": agreed_count, "kappa": compute_kappa(first, second)}
