import pytest

from hilum.utils.worker_pool import WorkerPool, map_in_process


@pytest.fixture(scope="module", autouse=True)
def module_in_process_workers():
    """As `in_process_workers`, for the fixtures that a module's tests share."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WorkerPool, "map", lambda _, *arguments, **options: map_in_process(*arguments, **options))
        yield


@pytest.fixture
def page(tab):
    """A tab of the narrowest supported width."""
    tab.set_viewport_size({"width": 1024, "height": 768})
    return tab
