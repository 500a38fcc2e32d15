"""Score `hilum label` on the Open-i reports and the NegEx kit.

    python benchmarks/labels_accuracy.py DATA/reports [--method scope|syntax]

A hash of the ids splits each set in two. The rules were written from the errors of the development half.
The held-out half is only scored.
"""

import argparse
import csv
import re
import sys
import tempfile
import zlib
from collections import Counter
from functools import lru_cache
from pathlib import Path

import hilum
from hilum.io.tables import write_table
from hilum.labeler.evidence import list_mentions
from hilum.labeler.layout.sections import split_sections
from hilum.labeler.metrics import Score
from hilum.labeler.pipeline import ReportLabeler
from hilum.labeler.vocabulary import Finding, Vocabulary

MIN_F1 = {"Open-i, 14 findings": 0.935, "NegEx kit": 0.96}
SUBSETS = {"development": {0}, "held out": {1}, "whole": {0, 1}}


def get_fold(case_id):
    return zlib.crc32(case_id.encode()) % 2


def score_open_i(data_directory, method, folds):
    """Return the scores of `--gold`. A report that no coder indexed is not scored for Normal."""
    with (data_directory / "gold.csv").open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if get_fold(row["report_id"]) in folds]
    for row in rows:
        if row["no_indexing"] == "1":
            row["normal"] = "-1"
    with tempfile.TemporaryDirectory() as temporary_directory:
        gold_path = Path(temporary_directory, "gold.csv")
        write_table(gold_path, list(rows[0]), [row.values() for row in rows])
        return hilum.label(data_directory / "reports.csv", gold=gold_path, method=method).scores


@lru_cache(maxsize=1)
def create_labeler(concept, method):
    return ReportLabeler(Vocabulary((Finding("Concept", terms=(concept,)),)), method)


def is_negated(concept, sentence, method):
    """The kit writes the concept in capitals in its sentence. It tests cues, so headings are removed."""
    sentence = re.sub(r"\s+", " ", sentence)
    text = " ".join(sentence[start:end] for _, start, end in split_sections(sentence))
    _, evidence = create_labeler(concept.lower(), method).analyze_report(text)
    mentions = list_mentions(evidence)
    target_mentions = [mention for mention in mentions if mention.text.isupper()] or mentions
    return any(mention.status == "negated" for mention in target_mentions)


def label_negex_kit(data_directory, method):
    """Return each case's id, whether hilum negates it, and whether the kit does."""
    with (data_directory / "negex-kit.tsv").open(encoding="utf-8", newline="") as file:
        rows = sorted(csv.reader(file, delimiter="\t"), key=lambda row: row[1].lower())  # by concept
    return [
        (case_id, is_negated(concept, sentence, method), target == "Negated")
        for case_id, concept, sentence, target in rows
    ]


def score_negex_kit(cases, folds):
    counts = Counter((predicted, target) for case_id, predicted, target in cases if get_fold(case_id) in folds)
    return Score.from_counts("Negated", counts[True, True], counts[True, False], counts[False, True])


def print_score(name, subset, score):
    print(f"{name:21}{subset:13}{score.precision:10.3f}{score.recall:10.3f}{score.f1:10.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path, help="contains reports.csv, gold.csv and negex-kit.tsv")
    parser.add_argument("--method", default="scope")
    options = parser.parse_args()

    negex_cases = label_negex_kit(options.data_directory, options.method)
    scores = {}
    print(f"{'':34}{'precision':>10}{'recall':>10}{'F1':>10}")
    for subset, folds in SUBSETS.items():
        *finding_scores, normal_score, micro_average = score_open_i(options.data_directory, options.method, folds)
        scores["Open-i, 14 findings", subset] = micro_average
        scores["Open-i, Normal", subset] = normal_score
        scores["NegEx kit", subset] = score_negex_kit(negex_cases, folds)
        if subset == "whole":
            for score in finding_scores:
                print_score(score.finding, subset, score)
    for (name, subset), score in sorted(scores.items()):
        print_score(name, subset, score)
    missed_targets = {name: target for name, target in MIN_F1.items() if scores[name, "whole"].f1 < target}
    sys.exit(f"Below the target F1: {missed_targets}" if missed_targets else 0)


if __name__ == "__main__":
    main()
