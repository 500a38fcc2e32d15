"""Isolation, ordering and prefetching in the worker pool."""

import pytest

from hilum import Unreadable
from hilum.utils.worker_pool import WorkerPool


@pytest.fixture(scope="module")
def pool():
    with WorkerPool(2) as pool:
        yield pool


@pytest.mark.parametrize(
    ("expression", "expected_reason"),
    [
        ("(_ for _ in ()).throw(__import__('hilum').Unreadable('damaged'))", "damaged"),
        ("__import__('os')._exit(9)", "crashed"),
    ],
)
def test_an_error_or_a_crash_fails_only_its_item(pool, expression, expected_reason):
    before, failure, after = pool.map(eval, ["1", expression, "2"])
    assert [before, after] == [1, 2]
    assert isinstance(failure, Unreadable)
    assert expected_reason in str(failure)


def test_a_timeout_fails_only_its_item(pool):
    [failure] = pool.map(eval, ["__import__('time').sleep(60)"], timeout_seconds=0.2)
    assert isinstance(failure, Unreadable)
    assert "over 0.2 s" in str(failure)
    assert list(pool.map(abs, [-1])) == [1]


def test_printing_in_a_worker_does_not_corrupt_its_reply(pool):
    assert list(pool.map(eval, ["print('noise', flush=True) or 2"])) == [2]


def test_map_keeps_the_order_and_prefetches_few_items(pool):
    items = iter(range(1000))
    results = pool.map(abs, items)
    assert [next(results) for _ in range(50)] == list(range(50))
    assert next(items) < 70
