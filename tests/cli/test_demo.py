import os
import subprocess
import sys
import zipfile
from pathlib import Path

from support.common import read_rows

SMALL_DEMO_SCRIPT = """
import hilum.api.demo
print(hilum.__file__)
hilum.api.demo.STUDY_COUNT = 40
import hilum.__main__
"""


def run_python(*arguments, **options):
    result = subprocess.run([sys.executable, *arguments], check=False, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_demo_runs_from_a_built_wheel_outside_the_checkout(backbones, tmp_path):
    run_python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=Path(__file__).parents[2])
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "installed")}
    arguments = ["demo", "--backbone", backbones / "test_resnet.safetensors"]
    stdout = run_python("-c", SMALL_DEMO_SCRIPT, *arguments, cwd=tmp_path, env=environment)
    assert "installed" in stdout.splitlines()[0]
    assert "synthetic" in stdout

    demo_directory = tmp_path / "hilum-demo"
    labels = read_rows(demo_directory / "hospital/labels.csv")
    true_boxes = read_rows(demo_directory / "hospital/true_boxes.csv")
    labeled_images = {row["image"] for row in labels if row["Mass"] == "1"}
    assert labeled_images == {row["image"] for row in true_boxes if row["finding"] == "Mass"}
    assert (demo_directory / "run/report.html").exists()
    assert len(read_rows(demo_directory / "results/predictions.csv")) == 6
