"""Atomic file writes."""

import pytest

from hilum.utils.atomic_write import atomic_write


def test_a_failed_write_leaves_only_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(OSError, match="full"), atomic_write(tmp_path / "a") as temporary_path:
        temporary_path.write_text("ne")
        raise OSError("disk full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
