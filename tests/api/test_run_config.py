"""config.toml repeats a run, and arguments override it."""

import tomllib
from importlib.metadata import version

import pandas as pd
import pytest
from support.cli import invoke_cli
from support.common import write_cohort

import hilum
from hilum import Refusal
from hilum.api.common.run_config import RunConfig, RunRecord
from hilum.api.common.run_record import add_record, create_training_config, get_recorded_plan

SETTINGS = {"size": 64, "heads": 1, "epochs": 2}

pytestmark = pytest.mark.usefixtures("in_process_workers")


def read_weights(run_directory):
    return (run_directory / "model/weights.safetensors").read_bytes()


def write_config(directory, text):
    (directory / "config.toml").write_text(text)
    return directory / "config.toml"


def test_config_repeats_a_run_from_another_working_directory(fast_options, tmp_path, monkeypatch):
    monkeypatch.setattr("hilum.api.train._score_saved_model", lambda *_, **__: None)
    monkeypatch.setattr(hilum.Evaluation, "read", lambda _: None)
    monkeypatch.setattr("hilum.cli.training_commands.print_evaluation", lambda _: None)
    table_path = write_cohort(tmp_path / 'a "b"', 40, split=lambda index: "test" if index >= 30 else "train")
    table_path.write_text(table_path.read_text().replace("image,", "Scan 1,", 1))
    monkeypatch.chdir(table_path.parent)
    options = {"backbone": fast_options["backbone"], "settings": SETTINGS, "columns": {"image": "Scan 1"}}
    hilum.train("findings", "cohort.csv", tmp_path / "first", seed=3, **options)

    content = tomllib.loads((tmp_path / "first/config.toml").read_text())
    assert (content["data"], content["seed"], content["settings"]) == (str(table_path), 3, SETTINGS)
    assert content["default_settings"]["crop_borders"] is True
    assert content["recorded"]["versions"]["torch"] == version("torch")
    assert content["recorded"]["plan"]

    monkeypatch.chdir(tmp_path)
    assert invoke_cli("train", "--config", "first/config.toml", "--out", "second").exit_code == 0
    assert read_weights(tmp_path / "second") == read_weights(tmp_path / "first")
    assert tomllib.loads((tmp_path / "second/config.toml").read_text()) == content
    assert invoke_cli("train", "--config", "first", "--out", "first").exit_code == 0  # the same job


def test_command_line_overrides_only_the_options_that_it_has(tmp_path, monkeypatch):
    text = 'task="classes"\ndata="a.csv"\nseed=3\nother_site=true\n[settings]\nsize=64\nepochs=2\n'
    path = write_config(tmp_path, text + '[dataset]\nencoding="cp1252"\ncolumns={image="A", label="B"}')
    configs = []

    def capture_config(config, *_):
        configs.append(config)
        raise Refusal

    monkeypatch.setattr("hilum.api.train._run_training", capture_config)
    with pytest.raises(Refusal):
        invoke_cli("train", "--config", path, "--out", "out", "--seed", 0, "--set", "epochs=5", "--column", "label=C")
    [config] = configs
    assert (config.task, config.data, config.seed, config.other_site) == ("classes", str(tmp_path / "a.csv"), 0, True)
    assert config.settings == {"size": 64, "epochs": "5"}
    assert config.dataset == {"encoding": "cp1252", "columns": {"image": "A", "label": "C"}}


def test_leakage_overrides_do_not_apply_to_other_data(tmp_path, caplog):
    path = write_config(tmp_path, 'task="classes"\ndata="a.csv"\nother_site=true\n[dataset]\nindependent_images=true')
    same = RunConfig.from_arguments(path, data=tmp_path / "a.csv")
    assert same.other_site and same.dataset_options.independent_images
    other = RunConfig.from_arguments(path, data=tmp_path / "b.csv")
    assert not other.other_site and not other.dataset_options.independent_images
    assert "`independent_images` in the config file is ignored" in caplog.text


def test_recorded_plan_applies_only_to_the_same_job(backbones, tmp_path, caplog):
    arguments = {"task": "findings", "data": "a.csv", "backbone": backbones / "test_resnet.safetensors", "minutes": 2}
    first = RunConfig.from_arguments(None, **arguments)
    config = create_training_config(first)
    record = {"data_hash": "a", "device_type": "cpu", "model_settings": config.settings.model_dump()}
    add_record(first, config, first.dataset_options, plan={"steps": 7}, **record).write_file(tmp_path / "config.toml")

    def get_plan(data_hash, **overrides):
        repeat = RunConfig.from_arguments(tmp_path, **overrides)
        return get_recorded_plan(repeat, create_training_config(repeat), data_hash)

    assert get_plan("a") == {"steps": 7}
    assert get_plan("a", settings={"epochs": 90}) == get_plan("a", minutes=9) == {}
    assert not caplog.text
    assert get_plan("b") == {}
    assert "images differ" in caplog.text


def test_recorded_default_is_set_only_if_the_default_has_changed(tmp_path):
    text = 'task="anomalies"\ndata="a.csv"\nrecipe="anogan"\n[default_settings]\ncrop=true\nmargin=0.25'
    settings = create_training_config(RunConfig.from_arguments(write_config(tmp_path, text))).settings
    assert settings.margin == 0.25
    assert settings.model_fields_set == {"margin"}
    assert RunConfig.from_arguments(tmp_path, recipe="acae").default_settings == {}


def test_dataframe_is_not_stored_and_must_be_passed_again(tmp_path):
    frame = pd.DataFrame({"image": ["secret.png"]})
    RunConfig(task="classes", data=frame, recorded=RunRecord()).write_file(tmp_path / "config.toml")
    assert "secret" not in (tmp_path / "config.toml").read_text()
    with pytest.raises(Refusal, match="Pass `data` again"):
        RunConfig.from_arguments(tmp_path)
    assert RunConfig.from_arguments(tmp_path, data=frame).data is frame


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("task = ", "cannot read it as TOML"),
        ("minuets = 3", "Did you mean 'minutes'"),
        ('seed = "x"', "`seed` is not valid"),
        ("data = 3", "`data` is not valid"),
        ('[dataset]\nindependent_images = "no"', "`dataset.independent_images` is not valid"),
        ("[dataset]\nshet = 1", "Did you mean 'sheet'"),
        ('task = "classes"', "DATA is missing"),
    ],
)
def test_invalid_config_is_refused(text, message, tmp_path):
    with pytest.raises(Refusal, match=message):
        hilum.train(config=write_config(tmp_path, text), out=tmp_path / "out")
