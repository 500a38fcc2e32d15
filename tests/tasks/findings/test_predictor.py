"""The behavior that the findings predictor takes from `ImagePredictor`."""

import numpy as np
import pytest
import tifffile
from support.common import FIXTURES

import hilum


@pytest.mark.usefixtures("in_process_workers")
def test_omitted_channels_are_reported_once_per_call(tmp_path, caplog):
    planes = np.random.default_rng(0).integers(0, 256, (4, 64, 64), np.uint8)
    paths = [tmp_path / "a.ome.tif", tmp_path / "b.ome.tif"]
    metadata = {"axes": "CYX", "Channel": {"Name": ["DAPI", "FITC", "TRITC", "Cy5"]}}
    for path in paths:
        tifffile.imwrite(path, planes, photometric="minisblack", metadata=metadata)
    assert len(hilum.load(FIXTURES / "format-1-findings").predict(paths)) == 2
    (warning,) = [message for message in caplog.messages if "--channels" in message]
    assert "a.ome.tif has more channels than a model takes, so it omits 1 of them" in warning
