"""What every registered recipe must do: learn, resume, export, reload and predict."""

from functools import cache

import numpy as np
import pytest
from support.recipes import RECIPE_CASES, get_training_options, write_separable_cohort

import hilum
from hilum.tasks.registry import TASKS
from hilum.training import trainer

RECIPES = [(task.name, recipe.name) for task in TASKS.values() for recipe in task.list_recipes()]
MIN_SCORE = 0.85  # chance is 0.5 for AUC and accuracy, and 0.33 for IoU

pytestmark = pytest.mark.usefixtures("in_process_workers")


@pytest.fixture(scope="module")
def get_cohort(tmp_path_factory):
    return cache(lambda task: write_separable_cohort(task, tmp_path_factory.mktemp(task)))


def read_main_score(run_directory):
    metrics = hilum.Evaluation.read(run_directory).metrics
    if metrics["task"] == "anomalies":
        return next(iter(metrics["anomalies"].values()))["auc"]["value"]
    if metrics["task"] in ("classes", "grades"):
        return metrics["overall"]["accuracy"]["value"]
    return metrics["mean"]["iou" if metrics["task"] == "tissue" else "auc"]["value"]


def interrupt_after_first_checkpoint(patch):
    save_checkpoint = trainer.Trainer._save_checkpoint

    def save_and_interrupt(self):
        save_checkpoint(self)
        raise KeyboardInterrupt

    patch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
    patch.setattr(trainer.Trainer, "_save_checkpoint", save_and_interrupt)


def test_every_recipe_has_a_case():
    assert set(RECIPE_CASES) == set(RECIPES)


@pytest.mark.parametrize(("task", "recipe"), RECIPES)
def test_every_setting_has_a_description(task, recipe):
    fields = TASKS[task].get_recipe(recipe).settings_class.get_public_fields()
    assert [name for name, field in fields.items() if not field.description] == []


@pytest.mark.parametrize(("task", "recipe"), RECIPES)
def test_recipe_learns_resumes_exports_and_predicts(task, recipe, get_cohort, backbones, tmp_path, monkeypatch, caplog):
    table, run_directory = get_cohort(task), tmp_path / "run"
    options = get_training_options(task, recipe, backbones / "test_efficientnet.safetensors") | {"device": "cpu"}
    uses_trainer = (task, recipe) != ("anomalies", "default")
    if uses_trainer:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt_after_first_checkpoint(patch)
            hilum.train(task, table, run_directory, **options)
    with caplog.at_level("INFO", "hilum"):
        hilum.train(task, table, run_directory, **options)
    assert ("Resuming from step 1." in caplog.text) == uses_trainer
    assert read_main_score(run_directory) >= MIN_SCORE

    images = sorted(table.parent.glob("[0-3].tif" if task == "tissue" else "9[0-3].png"))
    model = hilum.load(run_directory / "model", "cpu")
    assert ("fp32" in model.card.precisions) == (recipe != "anogan")  # a latent search needs gradients
    exported = model.predict(images).to_frame().select_dtypes("float")
    assert len(exported) == len(images)

    monkeypatch.setattr("hilum.api.model.get_native_precisions", list)
    rebuilt = hilum.load(run_directory / "model", "cpu").predict(images).to_frame().select_dtypes("float")
    np.testing.assert_allclose(exported, rebuilt, atol=0.2 if task == "anomalies" else 0.02, rtol=0.05)
