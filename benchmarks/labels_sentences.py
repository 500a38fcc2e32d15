"""Score `hilum label` on the synthetic, model-labelled sentences of benchmarks/labels_sentence_sets.

    python benchmarks/labels_sentences.py [TSV ...] [--method scope|syntax] [--errors]

Each row has a text (`\\n` is a line break), a finding and its expected label: 1, 0, -1 or blank, several of these
joined by "or", or "not 1". A report that fails counts as wrong, even where "not 1" is expected.
The rules were corrected on these sets, so they detect regressions and do not estimate the accuracy on new text.
"""

import argparse
import csv
from pathlib import Path

from hilum.labeler.pipeline import ReportLabeler
from hilum.labeler.vocabulary import load_vocabulary
from hilum.utils.errors import Unreadable

SENTENCE_DIRECTORY = Path(__file__).parent / "labels_sentence_sets"


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def is_expected(actual, expected):
    if expected.startswith("not "):
        return actual not in (expected.removeprefix("not "), "failed")
    return actual in expected.split(" or ")


def find_errors(rows, method="scope"):
    """Return each row whose label is not the expected one, with that label."""
    vocabulary = load_vocabulary()
    labeler = ReportLabeler(vocabulary, method)
    errors = []
    for row in rows:
        try:
            flags, _ = labeler.analyze_report(row["text"].replace("\\n", "\n"))
            value = labeler.compute_labels(flags)[vocabulary.label_names.index(row["finding"])]
            actual = "blank" if value is None else str(value)
        except Unreadable:
            actual = "failed"
        if not is_expected(actual, row["expected"]):
            errors.append((row, actual))
    return errors


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", type=Path, nargs="*", default=sorted(SENTENCE_DIRECTORY.glob("*.tsv")))
    parser.add_argument("--method", default="scope")
    parser.add_argument("--errors", action="store_true", help="list the wrong rows")
    options = parser.parse_args()
    for path in options.paths:
        rows = read_rows(path)
        errors = find_errors(rows, options.method)
        print(f"{path.name}: {len(errors)} of {len(rows)} wrong ({len(errors) / len(rows):.1%})")
        if options.errors:
            for row, actual in errors:
                print(f"  {row['finding']}: expected {row['expected']}, got {actual}: {row['text']}")


if __name__ == "__main__":
    main()
