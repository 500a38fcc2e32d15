"""Readers' answers, in an append-only journal with one line of JSON per action."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from hilum.viewer.review_directory import create_write_lock, get_timestamp

ANSWERS_FILE = "answers.jsonl"

Answer = list[str]  # class names; empty for a negative image
AnswersByReader = dict[str, dict[str, Answer]]  # reader -> case key -> answer


class AnswerJournal:
    """The latest answer of each reader for each case. Several threads and processes can share the file.

    Args:
        directory: The review directory.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory / ANSWERS_FILE
        self.lock = create_write_lock(directory)
        self._offset = 0
        self._answers: AnswersByReader = defaultdict(dict)

    def read_answers(self) -> AnswersByReader:
        """Return a copy of all current answers, including those that another process has appended."""
        with self.lock:
            self._replay_new_lines()
            return {reader: dict(answers) for reader, answers in self._answers.items() if answers}

    def append_answers(
        self, reader: str, is_blind: bool, changes: Mapping[str, Answer | None], get_name: Callable[[str], str]
    ) -> None:
        """Store one action, and return once it is on the disk.

        Args:
            reader: Who answered.
            is_blind: Whether the model's answer was hidden.
            changes: The new answer by case key. None removes the reader's answer.
            get_name: Returns the image or report that a key stands for, which makes the file readable by itself.
        """
        answers = [{"key": key, "name": get_name(key), "answer": answer} for key, answer in changes.items()]
        line = json.dumps({"time": get_timestamp(), "reader": reader, "blind": is_blind, "answers": answers})
        with self.lock, self._path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            is_truncated = file.read(1) not in (b"", b"\n")  # a killed process left part of a line
            file.write(b"\n" * is_truncated + line.encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def _replay_new_lines(self) -> None:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            lines = file.readlines()
            self._offset = file.tell()
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):  # a truncated line is an action that was never confirmed
                action = json.loads(line)
                answers = self._answers[action["reader"]]
                for change in action["answers"]:
                    if change["answer"] is None:
                        answers.pop(change["key"], None)
                    else:
                        answers[change["key"]] = change["answer"]


def find_consensus(answers_by_reader: AnswersByReader) -> dict[str, Answer | None]:
    """Return, by case key, the answer that over half of the case's readers gave, or None if there is none."""
    votes: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
    for answers in answers_by_reader.values():
        for key, answer in answers.items():
            votes[key][tuple(sorted(answer))] += 1
    consensus: dict[str, Answer | None] = {}
    for key, counts in votes.items():
        [(commonest_answer, count)] = counts.most_common(1)
        consensus[key] = list(commonest_answer) if 2 * count > counts.total() else None
    return consensus
