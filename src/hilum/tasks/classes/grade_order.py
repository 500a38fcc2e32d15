"""Normalizing the spellings of labels, and inferring the order of grades from their names."""

import math
import re
import unicodedata

_DASHES_TO_MINUS = str.maketrans(dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{EM DASH}\N{HYPHEN}\u30fc", "-"))
_TRACE_RANK = 0.5
_SIGN_RANKS = {
    **dict.fromkeys(["-", "neg", "negative"], 0.0),
    **dict.fromkeys(["±", "+-", "-+", "+/-", "-/+", "trace"], _TRACE_RANK),
}
_ROMAN_NUMERALS = ["0", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix", "x"]
_PREFIX = re.compile(r"(grade|stage|[a-z]*(?=[:#.-]?\d))")  # as in Grade II or KL0
_MAX_SCALE_LENGTH = 10  # numbers that are further apart are codes or percentages


def normalize_label(label: str) -> str:
    """Return a key that ignores case, spaces, a final period, and a spreadsheet's 2.0 for 2."""
    text = unicodedata.normalize("NFKC", label).casefold()
    text = re.sub(r"[\s_]+|(?<=\w)\.$", "", text).translate(_DASHES_TO_MINUS)
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)


def normalize_grade(label: str) -> str:
    """Return a key as `normalize_label` does, which also equates (++), ++ and 2+, and the spellings of ±."""
    unbracketed = re.sub(r"^[(\[](.+)[)\]]$", r"\1", normalize_label(label))
    key = normalize_label(unbracketed)
    if set(key) == {"+"}:
        return f"{len(key)}+"
    return "±" if _SIGN_RANKS.get(key) == _TRACE_RANK else key


def infer_grade_ranks(grades: list[str]) -> list[float] | None:
    """Return a number for each `normalize_grade` key, or None unless all belong to one known scale."""
    grades = _remove_common_prefix(grades)
    has_unassessable_grade = "x" in grades and "ix" not in grades  # X alone means "cannot be assessed"
    if set(grades) <= set(_ROMAN_NUMERALS) and not has_unassessable_grade:
        return [float(_ROMAN_NUMERALS.index(grade)) for grade in grades]
    if "-" in grades and not any(grade.endswith(("+", "±")) for grade in grades):
        return None  # among plain numbers, a dash means a missing value
    ranks = [rank for rank in map(_parse_rank, grades) if rank is not None]
    return ranks if len(set(ranks)) == len(grades) else None  # 1 and 1+ are two grades on some scales


def _remove_common_prefix(grades: list[str]) -> list[str]:
    prefixes = {match[0] for match in map(_PREFIX.match, grades) if match}
    prefix = prefixes.pop() if len(prefixes) == 1 else ""
    if not prefix or not all(grade.startswith(prefix) for grade in grades):
        return grades
    return [re.sub(r"^[:#.-](?=\w)", "", grade.removeprefix(prefix)) for grade in grades]


def _parse_rank(grade: str) -> float | None:
    if re.fullmatch(r"[+-]?\d+([.,]\d+)?|\d+\+", grade):
        return float(grade.rstrip("+").replace(",", "."))
    return _SIGN_RANKS.get(grade)


def insert_missing_grades(grades: list[str]) -> list[str]:
    """Insert the integer grades that ordered `grades` skip, so that 1 and 3 are never adjacent."""
    ranks = infer_grade_ranks(grades)
    if not ranks or ranks != sorted(ranks) or ranks[-1] - ranks[0] > _MAX_SCALE_LENGTH:
        return grades
    suffix = "+" if grades[-1].endswith("+") else ""
    grades_by_rank = {float(rank): f"{rank}{suffix}" for rank in range(math.ceil(ranks[0]), math.ceil(ranks[-1]))}
    grades_by_rank.update(zip(ranks, grades, strict=True))
    return [grades_by_rank[rank] for rank in sorted(grades_by_rank)]
