"""Training on backbones from the hub, and what the stored model and its report then hold."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from support.published_models import install_mock_hub, write_timm_model
from support.recipes import RECIPE_CASES, write_separable_cohort

import hilum
from hilum.api.common.backbone_notes import get_backbone_notes
from hilum.inference.model_config import BackboneConfig
from hilum.networks.pretrained_weights import resolve_auxiliary_backbone, resolve_backbone
from hilum.training import export

pytestmark = pytest.mark.usefixtures("in_process_workers")


def test_model_with_two_hub_backbones_and_external_onnx_data_is_self_contained(tmp_path, monkeypatch):
    install_mock_hub(tmp_path / "hub", monkeypatch)
    monkeypatch.setattr(export, "MAX_EMBEDDED_WEIGHT_BYTES", 1000)
    write_timm_model(tmp_path / "hub/lab/net", licence="cc-by-nc-4.0")
    write_timm_model(tmp_path / "own", "test_resnet", {"channels": [8, 8, 16, 16]})
    settings = RECIPE_CASES["classes", "default"].settings | {"tuned": str(tmp_path / "own"), "epochs": 1}
    table = write_separable_cohort("classes", tmp_path / "cohort")
    hilum.train("classes", table, tmp_path / "run", backbone="hf-hub:lab/net", settings=settings)
    shutil.rmtree(tmp_path / "hub")
    shutil.rmtree(tmp_path / "own")

    notes = json.loads((tmp_path / "run/metrics.json").read_text())["notes"]
    assert sum("lab/net has a non-commercial licence (cc-by-nc-4.0)" in note for note in notes) == 1
    assert "non-commercial licence" in (tmp_path / "run/report.html").read_text()
    directory = shutil.copytree(tmp_path / "run/model", tmp_path / "moved")
    assert all(tmp_path.name.encode() not in path.read_bytes() for path in directory.iterdir())

    model, torch_model = hilum.load(directory), hilum.load(directory)
    torch_model.config.precisions.clear()  # PyTorch then rebuilds both backbones from model.json
    results = [item.predict(tmp_path / "cohort/1.png")[0].probabilities["mass"] for item in (model, torch_model)]
    np.testing.assert_allclose(*results, atol=export.TOLERANCE)
    auxiliary_weights = resolve_auxiliary_backbone(
        resolve_backbone(str(directory), "unused"),
        setting_name="tuned",
        requested_name=None,
        default_primary_name="unused",
        default_auxiliary_name="unused",
    )
    assert auxiliary_weights.architecture.arguments == {"channels": [8, 8, 16, 16]}

    with (directory / "network.onnx.data").open("ab") as file:
        file.write(b"0")
    with pytest.raises(hilum.Refusal, match=r"network\.onnx\.data is damaged"):
        hilum.load(directory).predict(tmp_path / "cohort/1.png")


@pytest.mark.parametrize(
    ("dataset", "path", "patient"),
    [
        ("NIH ChestX-ray14", "images/00012345_001.png", "12345"),
        ("CheXpert", "valid/patient64541/study1/view1_frontal.jpg", ""),
        ("MIMIC-CXR", "02aa804e-bde0afdd-112c0b34-7bc16630-4e384014.jpg", ""),
        ("TCGA", "region_219.jpg", "TCGA-BL-A13I"),
        ("Kermany OCT", "CNV/CNV-1106195-4.jpeg", ""),
    ],
)
def test_note_counts_scored_images_of_a_pretraining_dataset(dataset, path, patient):
    sources = [SimpleNamespace(content=Path(name)) for name in (path, "20240131_001.png")]
    cohort = SimpleNamespace(sources=sources, rows=pd.DataFrame({"patient": [patient, "7"]}))
    auxiliary = BackboneConfig(name="lab/net", licence="apache-2.0", pretraining_datasets=[dataset, "GTEx"])
    [note] = get_backbone_notes([BackboneConfig(name="resnet18", auxiliaries=[auxiliary])], cohort)
    assert note.startswith(f"The backbone lab/net was pretrained on {dataset}, and 1 of the 2 scored images")


@pytest.mark.parametrize(
    ("licence", "note_count"), [("cc-by-nc-nd-4.0", 1), ("Owkin non-commercial", 1), ("mit", 0), ("own licence", 0)]
)
def test_only_a_non_commercial_licence_gets_a_note(licence, note_count):
    assert len(get_backbone_notes([BackboneConfig(name="net", licence=licence), None], None)) == note_count
