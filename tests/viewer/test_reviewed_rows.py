"""Retraining uses the file content and the series that the reader answered."""

from unittest.mock import Mock

import pytest
from support.display_results import create_result

from hilum.io.geometry import Region
from hilum.io.image_source import ImageSource
from hilum.outputs.display_result import ResultType
from hilum.outputs.review_page import write_case, write_index
from hilum.viewer.results import load_result_set
from hilum.viewer.retraining import collect_answered_rows
from hilum.viewer.retraining_job import _compare_answers


@pytest.mark.parametrize("source_options", [{}, {"crop": Region(1, 2, 30, 40)}, {"series": 2}])
def test_file_modified_after_prediction_is_excluded(tmp_path, source_options):
    image_path = tmp_path / "IM000001"
    image_path.touch()
    (tmp_path / "predictions.csv").touch()
    source = ImageSource("scan", image_path, **source_options)
    case = write_case(tmp_path, 1, create_result(ResultType.MULTILABEL), source, {"patient": "P1"})
    write_index(tmp_path, ResultType.MULTILABEL, [case], 0, "job")
    results = load_result_set(tmp_path, None, None)
    answers = {"Ann": {case["key"]: ["Mass"]}}
    [row], _ = collect_answered_rows(results, answers)
    assert row["answer"] == ["Mass"]

    image_path.write_bytes(b"the image of patient P2")
    assert collect_answered_rows(results, answers) == ([], ["Left out 1 file that changed after the prediction."])


def test_comparison_predicts_the_reviewed_series():
    model = Mock()
    model.predictor.predict_sources.return_value = [Mock(predictions=[])]
    _compare_answers([model, model], [{"name": "scan", "image": "scan.e2e", "e2e_series": 2, "answer": []}])
    [source], _ = model.predictor.predict_sources.call_args.args
    assert source.series == 2
