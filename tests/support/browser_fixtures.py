"""Fixtures for the external programs that check results: Chromium and dciodvfy."""

import shutil
import subprocess

import pytest


@pytest.fixture(scope="session")
def find_dicom_errors():
    """A function that returns the errors that dciodvfy, from dicom3tools, reports for some result files."""
    if not shutil.which("dciodvfy"):
        pytest.skip("dciodvfy is not installed")

    def find_errors(*paths):
        errors = []
        for path in paths:
            process = subprocess.run(["dciodvfy", path], capture_output=True, text=True, errors="replace", check=False)
            assert any(iod in process.stderr for iod in ("ComprehensiveSR", "SCImage", "Segmentation")), process.stderr
            errors += [f"{path}: {line}" for line in process.stderr.splitlines() if "Error" in line]
        return errors

    return find_errors


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    playwright = pytest.importorskip("playwright.sync_api")
    if not executable:
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def tab(browser):
    """A page in a new browser context. A script error, an alert or a CSP violation fails the test."""
    errors = []

    def handle_dialog(dialog):
        if dialog.type != "beforeunload":
            errors.append(dialog.message)
        dialog.accept()

    def handle_console_message(message):
        if "Content Security" in message.text:
            errors.append(message.text)

    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        context.set_default_timeout(30_000)
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", handle_dialog)
        page.on("console", handle_console_message)
        yield page
        assert not errors
