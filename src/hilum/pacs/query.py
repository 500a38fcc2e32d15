"""Selects the series to pull.

The search is for series, not studies: for a query on ModalitiesInStudy, Orthanc 1.10 returns only the first page.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import chain
from typing import NamedTuple, Self

from hilum.io.dicom.headers import MANUFACTURER
from hilum.pacs.client import PacsClient, SearchMatch
from hilum.utils.errors import Failure, Refusal, Unreadable, format_names
from hilum.utils.logging import logger

DateOption = date | str | None

_NON_IMAGE_MODALITIES = {"SR", "KO", "PR", "SEG", "DOC", "REG", "RTSTRUCT", "RTPLAN", "RTRECORD", "ECG", "AU", "ANN"}
_MAX_LOGGED_BODY_PART_COUNT = 8
_ONE_DAY = timedelta(days=1)


class DateRange(NamedTuple):
    """An inclusive range of study dates. None leaves that end unbounded."""

    first: date | None
    last: date | None

    @property
    def is_unbounded(self) -> bool:
        """Whether neither end is bounded."""
        return self.first is None and self.last is None

    def includes_date(self, study_date: date | None) -> bool:
        """Return whether `study_date` is in the range. Only an unbounded range includes an unknown date."""
        if study_date is None:
            return self.is_unbounded
        return (self.first or date.min) <= study_date <= (self.last or date.max)

    def split_at(self, pivot: date) -> list["DateRange"]:
        """Partition the range into the day `pivot`, and the days before and after it, if there are any."""
        ranges = [DateRange(pivot, pivot)]
        if (self.first or date.min) < pivot:
            ranges.append(DateRange(self.first, pivot - _ONE_DAY))
        if pivot < (self.last or date.max):
            ranges.append(DateRange(pivot + _ONE_DAY, self.last))
        return ranges

    def to_filters(self) -> dict[str, str]:
        """Return the QIDO-RS matching key, if one is needed."""
        if self.is_unbounded:
            return {}
        return {"StudyDate": "-".join(f"{bound:%Y%m%d}" if bound else "" for bound in self)}


@dataclass(frozen=True)
class SeriesQuery:
    """The filters of `pull`. An empty list matches every image modality, or every body part."""

    modalities: list[str]
    body_parts: list[str]
    date_range: DateRange

    @classmethod
    def from_options(
        cls, modality: str | Sequence[str], body_part: str | Sequence[str], since: DateOption, until: DateOption
    ) -> Self:
        """Parse the arguments of `pull`, and raise `Refusal` if one is invalid."""
        first_date = _parse_date_option("--since", since)
        last_date = _parse_date_option("--until", until)
        if first_date and last_date and first_date > last_date:
            raise Refusal(f"--since {since} is later than --until {until}. Swap them.")
        modalities = _parse_terms("--modality", modality)
        body_parts = _parse_terms("--body-part", body_part)
        return cls(modalities, body_parts, DateRange(first_date, last_date))

    def find_series(self, client: PacsClient) -> tuple[list[SearchMatch], list[Failure]]:
        """Return the matching series, and a failure for each date that the PACS does not list completely."""
        matches: list[SearchMatch] = []
        failures: list[Failure] = []
        # The standard supports list matching only for UIDs, so each modality needs a separate search.
        filter_sets = [{"Modality": modality} for modality in self.modalities] or [{}]
        try:
            for filters in filter_sets:
                matches += _ExhaustiveSearch(client, filters, failures).find_all(self.date_range)
        except Unreadable as error:
            raise Refusal(f"{client.url}: {error}. Narrow the query with --since and --until.") from None
        candidates = [series for series in dict.fromkeys(matches) if self._matches_series(series)]
        return self._filter_body_parts(candidates), failures

    def _matches_series(self, series: SearchMatch) -> bool:
        """Apply the filters again, since a server may ignore a key that it does not support."""
        modality = series.modality.upper()
        has_modality = modality in self.modalities if self.modalities else modality not in _NON_IMAGE_MODALITIES
        has_date = self.date_range.includes_date(_parse_study_date(series))
        return has_modality and has_date and series.manufacturer != MANUFACTURER

    def _filter_body_parts(self, candidates: list[SearchMatch]) -> list[SearchMatch]:
        if not self.body_parts:
            return candidates
        counts = Counter(series.body_part.upper() for series in candidates)
        excluded = [
            f"{body_part or 'not stated'} ({count:,})"
            for body_part, count in counts.most_common()
            if body_part not in self.body_parts
        ]
        if excluded:
            logger.info(f"Series excluded by body part: {format_names(excluded, _MAX_LOGGED_BODY_PART_COUNT)}.")
        return [series for series in candidates if series.body_part.upper() in self.body_parts]


@dataclass(frozen=True)
class _ExhaustiveSearch:
    """A series search for servers that silently limit the number of results, over all pages.

    The limit is detected when subranges of the dates return series that the whole range did not. The range is then
    bisected until each part is below the limit. A day that still reaches it is appended to `failures`.
    """

    client: PacsClient
    filters: dict[str, str]
    failures: list[Failure]

    def find_all(self, date_range: DateRange) -> list[SearchMatch]:
        return self._complete_matches(date_range, self._search_range(date_range), result_limit=None)

    def _search_range(self, date_range: DateRange) -> list[SearchMatch]:
        return self.client.search_all("series", **self.filters, **date_range.to_filters())

    def _complete_matches(
        self, date_range: DateRange, matches: list[SearchMatch], result_limit: int | None
    ) -> list[SearchMatch]:
        if result_limit and len(matches) < result_limit:
            return matches
        dates = sorted(filter(date_range.includes_date, filter(None, map(_parse_study_date, matches))))
        is_single_day = date_range.first is not None and date_range.first == date_range.last
        if is_single_day or not dates:
            if result_limit:
                reason = (
                    f"the PACS lists at most {result_limit:,} series per search, so some may be missing: "
                    "raise its limit"
                )
                self.failures.append(Failure(f"studies of {date_range.first}" if dates else "studies", reason))
            return matches

        median_date = dates[len(dates) // 2]
        matches_by_range = {subrange: self._search_range(subrange) for subrange in date_range.split_at(median_date)}
        if not result_limit and set(matches).issuperset(chain.from_iterable(matches_by_range.values())):
            return matches
        all_matches = list(matches)
        for subrange, subrange_matches in matches_by_range.items():
            all_matches += self._complete_matches(subrange, subrange_matches, result_limit or len(matches))
        return all_matches


def _parse_study_date(series: SearchMatch) -> date | None:
    try:
        return date.fromisoformat(re.sub(r"\D", "", series.study_date))
    except ValueError:
        return None


def _parse_terms(option_name: str, value: str | Sequence[str]) -> list[str]:
    """Return the distinct upper-case code strings in one or more comma-separated lists."""
    text = value if isinstance(value, str) else ",".join(value)
    terms = [term.strip().upper() for term in text.split(",")]
    for term in terms:
        if not re.fullmatch(r"[A-Z0-9_ -]{0,16}", term):
            raise Refusal(f"{option_name} {term} is not a DICOM term. Use terms such as CR,DX or CHEST.")
    return list(dict.fromkeys(filter(None, terms)))


def _parse_date_option(option_name: str, value: DateOption) -> date | None:
    if not value:
        return None
    try:
        return date.fromisoformat(value if isinstance(value, str) else f"{value:%Y-%m-%d}")
    except ValueError:
        raise Refusal(f"{option_name} {value} is not a date. Use the format 2024-01-31.") from None
