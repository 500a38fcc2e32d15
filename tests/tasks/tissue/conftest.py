import json
import shutil

import numpy as np
import pytest
from support.common import FIXTURES

from hilum.synthetic.slides import draw_slide, write_slide

STORED_MODEL = FIXTURES / "format-1-tissue"  # 3 microns per pixel, blocks of 256 pixels


@pytest.fixture(scope="session")
def synthetic_slide():
    """900 x 700 pixels of 2 microns, with their true classes."""
    return draw_slide(np.random.default_rng(7), 900, 700, 2.0)


@pytest.fixture(scope="session")
def slide_path(synthetic_slide, tmp_path_factory):
    path = tmp_path_factory.mktemp("slide") / "slide.tif"
    write_slide(path, synthetic_slide.pixels, 2.0)
    return path


@pytest.fixture
def copy_stored_model(tmp_path):
    """Return a function that copies a stored model, with other class names or `decoding` values."""

    def copy_model(classes=None, **decoding):
        directory = shutil.copytree(STORED_MODEL, tmp_path / "stored-model", dirs_exist_ok=True)
        config = json.loads((directory / "model.json").read_bytes())
        config["classes"] = classes or config["classes"]
        config["decoding"] |= decoding
        (directory / "model.json").write_text(json.dumps(config))
        return directory

    return copy_model
