"""Vocabularies: the findings of one organ and the terms that name them."""

import re
import tomllib
from dataclasses import dataclass, fields
from math import prod
from pathlib import Path
from typing import Any

from hilum.io.frames import TableSource, get_source_path, is_dataframe, read_source
from hilum.io.tables import TABLE_SUFFIXES, normalize_name
from hilum.utils.errors import Refusal, summarize_exception, unknown_name_error

CHEST_VOCABULARY_PATH = Path(__file__).parent / "data" / "chest.toml"
NORMAL_COLUMN = "Normal"

_MAX_PHRASES_PER_PATTERN = 10_000
# These keys also accept one string of words that whitespace separates.
_WORD_LIST_KEYS = ("anatomy", "elsewhere", "neutral", "healthy", "spellcheck", "transient", "outside")
_RESERVED_NAMES = {"normal", "nofinding", "image", "patient", "sex", "age", "view", "split", "findings"}


@dataclass(frozen=True)
class Finding:
    """One finding of a vocabulary. Each attribute but `name` is a TOML key.

    Attributes:
        name: The name in the output tables.
        concept: A code that is copied to each mention.
        terms: Patterns that name it.
        hints: Patterns that make it uncertain at most.
        sites: Anatomical sites that name it together with one of `abnormal`.
        abnormal: States of a site that assert it: "enlarged".
        normal: States of a site that negate it: "unremarkable".
        mimics: What it can be identified as instead: "the pneumothorax is a skin fold".
        equivalents: Alternatives that do not make it uncertain: "atelectasis or scarring".
        measured: Patterns that name it only with a measurement in `range`.
        range: The minimum and the exclusive maximum, in millimeters or as a ratio.
    """

    name: str
    concept: str = ""
    terms: tuple[str, ...] = ()
    hints: tuple[str, ...] = ()
    sites: tuple[str, ...] = ()
    abnormal: tuple[str, ...] = ()
    normal: tuple[str, ...] = ()
    mimics: tuple[str, ...] = ()
    equivalents: tuple[str, ...] = ()
    measured: tuple[str, ...] = ()
    range: tuple[float, float] = (0.0, 0.0)


@dataclass(frozen=True)
class Vocabulary:
    """The terms of one organ. Each attribute is a TOML key.

    Attributes:
        findings: The findings that get a column.
        others: Abnormalities that get no column, but make Normal 0.
        ignore: Patterns that contain a term and name no finding: "body mass".
        anatomy: Words that show that a report is about this organ.
        elsewhere: Words that show, without any of `anatomy`, that it is about another organ.
        neutral: Words for normal anatomy.
        healthy: Predicates that describe normal anatomy.
        spellcheck: Words that are recognized with one typing error.
        transient: The names of the findings for which "previous" means history.
        outside: Body parts in which a finding gets no label.
    """

    findings: tuple[Finding, ...]
    others: tuple[Finding, ...] = ()
    ignore: tuple[str, ...] = ()
    anatomy: tuple[str, ...] = ()
    elsewhere: tuple[str, ...] = ()
    neutral: tuple[str, ...] = ()
    healthy: tuple[str, ...] = ()
    spellcheck: tuple[str, ...] = ()
    transient: tuple[str, ...] = ()
    outside: tuple[str, ...] = ()

    @property
    def finding_names(self) -> list[str]:
        """The names of `findings`."""
        return [finding.name for finding in self.findings]

    @property
    def label_names(self) -> list[str]:
        """The label columns: `finding_names`, then Normal."""
        return [*self.finding_names, NORMAL_COLUMN]


def load_vocabulary(source: TableSource = CHEST_VOCABULARY_PATH, encoding: str | None = None) -> Vocabulary:
    """Read a TOML file, or a table with the columns `finding`, `term` and optionally `concept`.

    Raises:
        Refusal: If the file cannot be read, or is not a valid vocabulary.
    """
    path = get_source_path(source)
    is_table = is_dataframe(source) or path.suffix.lower() in TABLE_SUFFIXES
    content = _read_term_table(source, encoding) if is_table else _read_toml(path, encoding)
    try:
        return _parse_vocabulary(content)
    except Refusal as refusal:
        raise Refusal(f"{path}: {refusal}") from None


def _read_toml(path: Path, encoding: str | None) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding or "utf-8-sig"))
    except (OSError, ValueError, LookupError, RecursionError) as error:
        raise Refusal(
            f"{path}: cannot read the vocabulary ({summarize_exception(error)}). "
            "Pass a TOML file, or a table with the columns finding and term."
        ) from None


def _read_term_table(source: TableSource, encoding: str | None) -> dict[str, Any]:
    table = read_source(source, ["finding", "term", "terms", "concept"], encoding)
    column_names = [normalize_name(name).removesuffix("s") for name in table.columns]
    if "finding" not in column_names or "term" not in column_names:
        raise Refusal(f"{table.path}: a vocabulary table needs the columns finding and term. Add them to its header.")
    findings: dict[str, Any] = {}
    for _, cells in table.rows:
        row = dict(zip(column_names, cells, strict=True))
        finding = findings.setdefault(row["finding"], {"terms": []})
        finding["terms"].append(row["term"])
        finding["concept"] = row.get("concept") or finding.get("concept", "")
    return {"findings": findings}


def _parse_vocabulary(content: dict[str, Any]) -> Vocabulary:
    _validate_keys(content, Vocabulary)
    if not content.get("findings"):
        raise Refusal('The vocabulary has no findings. Add a table such as [findings.Tear] with terms = ["tear"].')
    findings = _parse_findings(content, "findings")
    others = _parse_findings(content, "others")
    word_lists = {key: _parse_patterns(content, key) for key in ("ignore", *_WORD_LIST_KEYS)}
    used_names = set(_RESERVED_NAMES)
    for finding in findings + others:
        name = normalize_name(finding.name)
        if not name or name in used_names:
            raise Refusal(f"The name {finding.name!r} is taken by another finding or column. Rename it.")
        used_names.add(name)
    return Vocabulary(findings, others, **word_lists)


def _validate_keys(table: dict[str, Any], schema: type) -> None:
    valid_keys = [field.name for field in fields(schema) if field.name != "name"]
    for key in table:
        if key not in valid_keys:
            raise unknown_name_error("key", key, valid_keys)


def _parse_findings(content: dict[str, Any], group: str) -> tuple[Finding, ...]:
    tables = content.get(group, {})
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise Refusal(f'Write each of the {group} as a table: [{group}.Tear], then terms = ["tear"].')
    findings = []
    for name, table in tables.items():
        _validate_keys(table, Finding)
        pattern_lists = {key: _parse_patterns(table, key) for key in table if key not in ("concept", "range")}
        finding = Finding(name, str(table.get("concept", "")), range=_parse_range(name, table), **pattern_lists)
        if bool(finding.sites) != bool(finding.abnormal) or not (finding.terms or finding.sites):
            raise Refusal(f"{name} is incomplete. Set `terms`, or both `sites` and `abnormal`.")
        findings.append(finding)
    return tuple(findings)


def _parse_range(name: str, table: dict[str, Any]) -> tuple[float, float]:
    if "range" not in table and "measured" not in table:
        return 0.0, 0.0
    match table.get("range"):
        case [int() | float() as minimum, int() | float() as maximum] if minimum < maximum and "measured" in table:
            return minimum, maximum
    raise Refusal(f"{name} needs both `measured` and an ascending `range`, such as range = [3, 30].")


def _parse_patterns(table: dict[str, Any], key: str) -> tuple[str, ...]:
    patterns = table.get(key, [])
    if isinstance(patterns, str) and key in _WORD_LIST_KEYS:
        patterns = patterns.split()
    if not isinstance(patterns, list) or not all(isinstance(text, str) and normalize_name(text) for text in patterns):
        raise Refusal(f'`{key}` must be a list of words or phrases, none empty. Write it as {key} = ["one", "two"].')
    for pattern in patterns:
        phrase_count = prod(group.count("|") + 1 for group in re.findall(r"\([^()]*\)", pattern))
        if phrase_count > _MAX_PHRASES_PER_PATTERN:
            raise Refusal(
                f"{pattern[:60]!r} expands to over {_MAX_PHRASES_PER_PATTERN:,} phrases. Use fewer alternatives."
            )
    return tuple(patterns)
