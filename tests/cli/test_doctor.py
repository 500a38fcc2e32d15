import sys
from importlib.metadata import version

from support.cli import invoke_cli

import hilum


def test_doctor_describes_the_installation_and_prints_no_token(monkeypatch):
    monkeypatch.setenv("HILUM_TOKEN", "secret-token")
    monkeypatch.setenv("HILUM_CORES", "3")
    result = invoke_cli("doctor")
    assert result.exit_code == 0, result.stdout
    sections = [line for line in result.stdout.splitlines() if not line.startswith(" ")]
    assert sections == ["Versions", "System", "Devices", "Precisions", "Formats", "Cache"]
    for expected in version("torch"), "3 usable cores", "fp32", "JPEG 2000":
        assert expected in result.stdout
    assert "secret-token" not in result.stdout


def test_broken_library_fails_only_its_own_check(monkeypatch):
    monkeypatch.setitem(sys.modules, "openslide", None)
    assert hilum.doctor().to_frame().query("failed")["name"].tolist() == ["slides"]
    assert invoke_cli("doctor").exit_code == 1
