import os

import pytest
from hypothesis import settings
from support.common import SHARED, write_cohort

import hilum  # this also turns telemetry off, before any test imports a library that sends it
from hilum.utils.process_tuning import reduce_garbage_collection
from hilum.utils.worker_pool import WorkerPool, map_in_process

pytest_plugins = ["support.browser_fixtures", "support.network_fixtures"]
reduce_garbage_collection()
if "PYTEST_XDIST_WORKER" in os.environ:  # the other cores have tests of their own
    os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HILUM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def in_process_workers(monkeypatch):
    """Decode in the test's own process, which saves starting workers where isolation is not under test."""
    monkeypatch.setattr(WorkerPool, "map", lambda _, *arguments, **options: map_in_process(*arguments, **options))


@pytest.fixture(scope="session")
def shared():
    """The directory of real data, which is not part of the project."""
    if not SHARED.is_dir():
        pytest.skip("the real data sets are not here")
    return SHARED


@pytest.fixture(scope="session")
def backbones(tmp_path_factory):
    """Files of seeded, untrained weights for tiny networks, so that tests need no download."""
    import timm
    import torch
    from safetensors.torch import save_file

    directory = tmp_path_factory.mktemp("backbones")
    for name in ("test_vit", "test_resnet", "test_efficientnet"):
        torch.manual_seed(0)
        save_file(timm.create_model(name).state_dict(), directory / f"{name}.safetensors")
    return directory


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    columns = {"Sex": lambda i: "FM"[i // 2 % 2], "Age": lambda i: 20 + i // 4, "Ward": lambda i: f"<w{i // 2 % 3}>"}
    return write_cohort(tmp_path_factory.mktemp("cohort"), 200, **columns)


@pytest.fixture(scope="session")
def fast_options(backbones):
    """Options with which the default recipe trains in seconds."""
    return {"backbone": backbones / "test_resnet.safetensors", "settings": {"size": 128, "heads": 2, "epochs": 30}}


@pytest.fixture(scope="session")
def run(cohort, fast_options, tmp_path_factory):
    """A finished run, which tests must not change."""
    directory = tmp_path_factory.mktemp("trained") / "run"
    hilum.train("findings", cohort, directory, boxes=cohort.with_name("true.csv"), by="ward", **fast_options)
    return directory
