"""Writing a review page for synthetic results, and operating it in a browser."""

import csv
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from hilum.io.image_source import ImageSource
from hilum.outputs.review_page import write_case, write_index


def write_results(output_directory, results, crop=None, image_directory=None, **index_options):
    """Write the page for results of files that exist, and return its URL."""
    cases = []
    image_directory = image_directory or output_directory
    image_directory.mkdir(parents=True, exist_ok=True)
    for number, result in enumerate(results, 1):
        path = image_directory / f"{result.image if result.image.isalnum() else number}.png"
        if not path.exists():
            path.touch()
        source = ImageSource(result.image, path, crop)
        cases.append(write_case(output_directory, number, result, source, {"patient": "=P+1"}))
    write_index(output_directory, results[0].result_type, cases, 0, "job", **index_options)
    return (output_directory / "index.html").as_uri()


def wait_for_picture(tab):
    tab.wait_for_selector("#picture img")


def open_page(tab, url):
    tab.goto(url)
    wait_for_picture(tab)


def get_listed_names(tab):
    return tab.locator(".row > :first-child").all_inner_texts()


def get_statuses(tab):
    return tab.locator(".row > :last-child").all_inner_texts()


def get_checked_names(tab):
    return tab.eval_on_selector_all("#scores input:checked", "inputs => inputs.map(input => input.ariaLabel)")


def press_keys(tab, *keys):
    for key in keys:
        wait_for_picture(tab)
        tab.keyboard.press(key)


def set_slider(tab, selector, value):
    script = "(slider, value) => { slider.value = value; slider.dispatchEvent(new Event('input')); }"
    tab.eval_on_selector(selector, script, value)


def save_table(tab, output_directory):
    with tab.expect_download() as download:
        tab.click("#save")
    download.value.save_as(output_directory / "downloads/reviewed.csv")
    return output_directory / "downloads/reviewed.csv"


def read_saved_rows(table_path):
    return list(csv.DictReader(table_path.read_text("utf-8-sig").splitlines()))


def get_screen_color(tab, x_fraction, y_fraction):
    wait_for_picture(tab)
    pixels = np.asarray(Image.open(BytesIO(tab.locator(".stack").first.screenshot())).convert("RGB"))
    return pytest.approx(pixels[int(y_fraction * pixels.shape[0]), int(x_fraction * pixels.shape[1])].tolist(), abs=4)
