import inspect
import subprocess
import sys
from dataclasses import fields

import pytest

import hilum
from hilum import Refusal
from hilum.cli import options
from hilum.data.options import DatasetOptions

HELP_SCRIPT = """
import sys, hilum.cli
sys.argv[1:] = ["train", "--help"]
try:
    hilum.cli.main()
finally:
    print({"torch", "pandas", "cv2", "openvino", "numpy"} & set(sys.modules))
"""


def test_help_imports_no_slow_library():
    stdout = subprocess.run([sys.executable, "-c", HELP_SCRIPT], capture_output=True, text=True, check=True).stdout
    assert "--patient-from" in stdout
    assert stdout.splitlines()[-1] == "set()"


def test_every_dataset_option_is_forwarded():
    expected = {field.name for field in fields(DatasetOptions)}
    assert set(inspect.signature(options._parse_dataset_options).parameters) == expected
    assert set(options._parse_dataset_options()) == expected


def test_every_public_name_resolves():
    assert {"train", "Model", "pacs"} <= set(hilum.__all__)
    assert [getattr(hilum, name).__name__.removeprefix("hilum.") for name in hilum.__all__] == hilum.__all__


def test_assignment_is_split_at_its_first_equals_sign():
    assert options.parse_assignments("--set", [" size = 64", "tuned=a=b"]) == {"size": "64", "tuned": "a=b"}


def test_assignment_without_a_value_is_refused():
    with pytest.raises(Refusal, match="Write --set size=VALUE"):
        options.parse_assignments("--set", ["size"])


def test_repeated_vary_key_is_refused():
    with pytest.raises(Refusal, match="names seed twice"):
        options.parse_vary(["seed=0", "seed=1"])
