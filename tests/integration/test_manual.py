"""The manual's generated tables are current, and the examples of docs/extending.md work."""

import re
import runpy
import sys
from importlib import import_module
from pathlib import Path

import pytest
import timm
from safetensors.torch import save_file
from support.recipes import write_separable_cohort

import hilum
import hilum.tasks.classes.recipes
from hilum.tasks.registry import TASKS

ROOT = Path(__file__).parents[2]
FAST_SETTINGS = {"size": 64, "epochs": 4, "batch": 16, "rate": 0.005}

pytestmark = pytest.mark.usefixtures("in_process_workers")


@pytest.fixture
def examples(tmp_path, monkeypatch):
    """Make the page's example files importable, as if they had been added to the package."""
    directory = tmp_path / "examples"
    page = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
    for name, content in re.findall(r"<!-- file: (\S+) -->\n```\w+\n(.*?)```", page, re.DOTALL):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)
    monkeypatch.syspath_prepend(directory)
    for package, subdirectory in [(hilum.tasks, "tasks"), (hilum.tasks.classes.recipes, "tasks/classes/recipes")]:
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(directory / subdirectory)])
    yield
    for name in [name for name in sys.modules if name.startswith("hilum.tasks.quality")]:
        del sys.modules[name]


def test_settings_tables_are_current():
    update_tables = runpy.run_path(str(ROOT / "scripts/generate_settings_tables.py"))["update_tables"]
    pages = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "docs").glob("*.md")}
    assert "| `crop_borders` | `true` |" in pages["training.md"]
    assert [name for name, text in pages.items() if update_tables(text) != text] == []


def test_example_recipe_learns_on_the_example_backbone(examples, tmp_path, monkeypatch):
    recipe = import_module("hilum.tasks.classes.recipes.small").SmallRecipe()
    monkeypatch.setattr(TASKS["classes"], "list_recipes", lambda: [recipe])
    import_module("tiny_backbone")
    weights_path = tmp_path / "tinynet.safetensors"
    save_file(timm.create_model("tinynet").state_dict(), weights_path)
    table = write_separable_cohort("classes", tmp_path / "data")

    options = {"recipe": "small", "backbone": weights_path, "settings": FAST_SETTINGS | {"dropout": 0.05}}
    model = hilum.train("classes", table, tmp_path / "run", **options)
    assert model.card.backbone.name == "tinynet"
    assert hilum.Evaluation.read(tmp_path / "run").metrics["overall"]["accuracy"]["value"] >= 0.9


def test_example_task_trains_compares_and_predicts(examples, backbones, tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "quality", import_module("hilum.tasks.quality.task").QualityTask())
    table = write_separable_cohort("classes", tmp_path / "data")
    table.write_text(table.read_text().replace("label", "quality").replace("normal", "good").replace("mass", "poor"))
    options = {"backbone": backbones / "test_efficientnet.safetensors", "settings": FAST_SETTINGS}

    hilum.train("quality", table, tmp_path / "run", **options)
    assert hilum.Evaluation.read(tmp_path / "run").to_frame().loc["Poor", "auc"] >= 0.9
    assert "on 20 images of 20 patients" in (tmp_path / "run/report.html").read_text(encoding="utf-8")

    options["settings"] = FAST_SETTINGS | {"epochs": 1}
    assert hilum.compare("quality", table, tmp_path / "folds", folds=2, **options).metrics["main"] == "auc"

    results = hilum.predict(tmp_path / "run", [table.with_name("98.png"), table.with_name("99.png")], tmp_path / "out")
    good_probability, poor_probability = results.to_frame()["p_Poor"]
    assert good_probability < poor_probability
    assert (tmp_path / "out/index.html").exists()
