"""The review of `label`'s output: search, evidence and corrections."""

from collections import Counter, defaultdict
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import FastAPI, HTTPException, Query
from pydantic import BaseModel

from hilum.io.tables import read_table, write_table
from hilum.outputs.html import render_template
from hilum.utils.errors import Refusal
from hilum.utils.output_directory import open_output_directory
from hilum.viewer.answers import Answer
from hilum.viewer.app import Action, ReaderName, ReviewOptions, ReviewSession
from hilum.viewer.reports import LABEL_VALUES, ReportTable, decode_answer, encode_answer, split_text

_PAGE_SIZE = 100
_SNIPPET_LENGTH = 90
_CHANGED_TEXT_WARNING = "This report's text differs from the one that was labelled, so nothing is highlighted."
_MISSING_TEXT_WARNING = "The source no longer has this report."


class SearchQuery(BaseModel):
    """A search. All its conditions must hold.

    Attributes:
        reader: Whose corrections apply.
        blind: Whether the labeler's labels are hidden.
        text: A substring of the id or the text, in any letter case.
        finding: A label column, or "" for any.
        value: That column's value. `named` is any but blank.
        show: Which reports, by the reader's answers.
        offset: The number of matches to skip.
    """

    reader: ReaderName
    blind: bool = False
    text: str = ""
    finding: str = ""
    value: Literal["named", "1", "0", "-1", "blank"] = "named"
    show: Literal["all", "open", "reviewed", "corrected"] = "all"
    offset: int = 0


class _Correction(Action):
    id: str
    labels: dict[str, Literal["1", "0", "-1", ""]]  # only those that change; none accepts the report as it is shown


class _UndoRequest(Action):
    key: str
    answer: Answer  # as the correction stored it
    previous_answer: Answer | None


class ReportSession(ReviewSession):
    """Serves the reports of a `ReportTable`."""

    def __init__(self, options: ReviewOptions, table: ReportTable) -> None:
        super().__init__(options)
        self._table = table
        self._search_texts = {key: f"{key}\n{table.texts.get(key, '')}".casefold() for key in table.labels}
        self._blank_labels = ("",) * len(table.label_names)

    def has_case(self, key: str) -> bool:
        report_id = self.get_case_name(key)
        return report_id in self._table.texts and key == self._table.compute_key(report_id)

    def get_case_name(self, key: str) -> str:
        return key.rpartition("#")[0]

    def is_valid_answer(self, answer: Answer) -> bool:
        values = decode_answer(self._table.label_names, answer)
        is_complete = sorted(encode_answer(self._table.label_names, values)) == sorted(answer)
        return is_complete and set(values) <= set(LABEL_VALUES)

    def render_page(self, page_options: dict[str, Any]) -> bytes:
        return render_template("viewer/reports.html", table=self._table, page_options=page_options)

    def _read_reviews(self, reader: str) -> dict[str, tuple[str, ...]]:
        answers = self.read_answers().get(reader, {})
        return {
            self.get_case_name(key): decode_answer(self._table.label_names, answer) for key, answer in answers.items()
        }

    def _get_proposal(self, report_id: str, is_blind: bool) -> tuple[str, ...]:
        return self._blank_labels if is_blind or self.options.is_blind else self._table.labels[report_id]

    def _get_status(self, report_id: str, review: tuple[str, ...] | None, is_blind: bool) -> str:
        if review is None:
            return ""
        if is_blind or self.options.is_blind:
            return "answered"
        return "accepted" if review == self._table.labels[report_id] else "corrected"

    def search_reports(self, query: SearchQuery) -> dict[str, Any]:
        """Return the number of matches, and one page of them. A report whose id is the search text comes first."""
        reviews = self._read_reviews(query.reader)
        needle = query.text.strip().casefold()
        report_ids = [key for key, text in self._search_texts.items() if needle in text]
        if query.text.strip() in self._table.labels:
            report_ids.sort(key=query.text.strip().__ne__)
        if query.show == "open":
            report_ids = [key for key in report_ids if key not in reviews]
        elif query.show != "all":
            report_ids = [key for key in report_ids if key in reviews]
        if query.show == "corrected":
            report_ids = [key for key in report_ids if self._get_status(key, reviews[key], query.blind) == "corrected"]
        if query.finding or query.value != "named":
            report_ids = self._filter_by_label(report_ids, query, reviews)

        rows = []
        for key in report_ids[max(query.offset, 0) :][:_PAGE_SIZE]:
            text = self._table.texts.get(key, "")
            start = max(text.casefold().find(needle) - _SNIPPET_LENGTH // 5, 0)
            status = self._get_status(key, reviews.get(key), query.blind)
            rows.append({"id": key, "snippet": text[start : start + _SNIPPET_LENGTH], "status": status})
        return {"matchCount": len(report_ids), "reviewedCount": len(reviews), "pageSize": _PAGE_SIZE, "rows": rows}

    def _filter_by_label(
        self, report_ids: list[str], query: SearchQuery, reviews: dict[str, tuple[str, ...]]
    ) -> list[str]:
        names = self._table.label_names
        if query.finding and query.finding not in names:
            raise Refusal(f"The labels have no column {query.finding!r}.")
        indices = [names.index(query.finding)] if query.finding else range(len(names) - 1)  # the last is Normal
        accepted_values = {"named": {"1", "0", "-1"}, "blank": {""}}.get(query.value, {query.value})
        rows = [reviews.get(key) or self._get_proposal(key, query.blind) for key in report_ids]
        matching_rows = {row for row in set(rows) if any(row[index] in accepted_values for index in indices)}
        return [key for key, row in zip(report_ids, rows, strict=True) if row in matching_rows]

    def describe_report(self, report_id: str, reader: str, is_blind: bool) -> dict[str, Any]:
        """Return a report's text in pieces, its mentions, the labeler's labels and the reader's."""
        if report_id not in self._table.labels:
            raise HTTPException(HTTPStatus.NOT_FOUND, "The labels have no such report.")
        text = self._table.texts.get(report_id, "")
        mentions = [] if is_blind or self.options.is_blind else self._table.get_mentions(report_id)
        is_aligned = all(text[mention.start : mention.end].split() == mention.text.split() for mention in mentions)
        warning = "" if is_aligned else _CHANGED_TEXT_WARNING
        review = self._read_reviews(reader).get(report_id)
        return {
            "id": report_id,
            "pieces": list(split_text(text, mentions if is_aligned else [])),
            "mentions": [mention._asdict() for mention in mentions],
            "proposal": self._get_proposal(report_id, is_blind),
            "review": review,
            "status": self._get_status(report_id, review, is_blind),
            "warning": self._table.warning or (warning if text else _MISSING_TEXT_WARNING),
        }

    def _undo_correction(self, request: _UndoRequest) -> None:
        """Revert the labels that one correction changed, except those that a later correction has changed again."""
        answers = request.answer, request.previous_answer or []
        if not (self.has_case(request.key) and all(map(self.is_valid_answer, answers))):
            raise Refusal("These labels have been replaced. Reload the page.")
        names, report_id = self._table.label_names, self.get_case_name(request.key)
        corrected_labels = decode_answer(names, request.answer)
        answer = request.previous_answer
        previous_labels = (
            self._get_proposal(report_id, request.blind) if answer is None else decode_answer(names, answer)
        )
        with self.journal.lock:
            current_labels = self._read_reviews(request.reader).get(report_id)
            if current_labels is None:
                return
            if current_labels != corrected_labels:
                versions = zip(previous_labels, corrected_labels, current_labels, strict=True)
                labels = [previous if current == corrected else current for previous, corrected, current in versions]
                answer = encode_answer(names, labels)
            is_blind = request.blind or self.options.is_blind
            self.journal.append_answers(request.reader, is_blind, {request.key: answer}, self.get_case_name)

    def export_table(self) -> Path:
        """Write labels.csv with the readers' majority labels, beside it so that its image paths hold. A tie is -1."""
        table = self._table
        if table.warning:
            raise Refusal(table.warning)
        votes = defaultdict(list)
        for answers in self.read_answers().values():
            for key, answer in answers.items():
                votes[self.get_case_name(key)].append(decode_answer(table.label_names, answer))
        source = read_table(table.path, ["Normal"])
        indices = [source.columns.index(name) for name in table.label_names]

        def correct_row(cells: list[str]) -> list[str]:
            for index, values in zip(indices, zip(*votes.get(cells[0], ()), strict=True), strict=False):
                [(value, count)] = Counter(values).most_common(1)
                cells[index] = value if 2 * count > len(values) else "-1"
            return cells

        path = table.path.absolute().with_suffix(".reviewed.csv")
        command = f"review-{table.path.stem}"
        with open_output_directory(path.parent, command, "", [path.name], overwrite=True, incremental=False) as output:
            write_table(output.staging / path.name, source.columns, (correct_row(cells) for _, cells in source.rows))
        return path

    def add_routes(self, app: FastAPI) -> None:
        @app.get("/api/reports")
        def get_reports(query: Annotated[SearchQuery, Query()]) -> dict[str, Any]:
            return self.search_reports(query)

        @app.get("/api/report")
        def get_report(id: str, reader: ReaderName, blind: bool = False) -> dict[str, Any]:
            return self.describe_report(id, reader, blind)

        @app.post("/api/report")
        def post_correction(correction: _Correction) -> dict[str, Any]:
            names = self._table.label_names
            if not correction.labels.keys() <= set(names):
                raise Refusal("These labels have been replaced. Reload the page.")
            key = self._table.compute_key(correction.id)
            if not self.has_case(key):
                raise Refusal("A report cannot be corrected without its text. Start again with --reports PATH.")
            is_blind = correction.blind or self.options.is_blind
            with self.journal.lock:  # so that two tabs' corrections of different findings merge
                report = self.describe_report(correction.id, correction.reader, correction.blind)
                labels = dict(zip(names, report["review"] or report["proposal"], strict=True)) | correction.labels
                changes = {key: encode_answer(names, list(labels.values()))}
                self.journal.append_answers(correction.reader, is_blind, changes, self.get_case_name)
            previous_answer = report["review"] and encode_answer(names, report["review"])
            return {"key": key, "answer": changes[key], "previous_answer": previous_answer}

        @app.post("/api/report/undo")
        def post_undo(request: _UndoRequest) -> None:
            self._undo_correction(request)

        @app.post("/api/export")
        def post_export() -> str:
            self.require_unblinded()
            return str(self.export_table())
