import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.common import FIXTURES, read_rows
from support.display_results import HTML_INJECTION, PREVIEW_GRAY, create_result, create_volume_results, write_dicom
from support.review_page import (
    get_checked_names,
    get_listed_names,
    get_screen_color,
    get_statuses,
    press_keys,
    read_saved_rows,
    save_table,
    set_slider,
    write_results,
)

import hilum
from hilum.data.cohort import load_cohort
from hilum.data.options import DatasetOptions
from hilum.io.geometry import Region
from hilum.io.image_source import ImageSource
from hilum.outputs.display_result import ResultType
from hilum.outputs.review_page import write_case, write_index


@pytest.fixture
def page_url(tmp_path):
    rows = [("a", 0.9, 0.05, ["Mass"]), ("b", 0.48, 0.01, []), ("c", 0.05, 0.7, ["Effusion"]), ("d", 0.1, 0.02, [])]
    results = [
        create_result(
            ResultType.MULTILABEL,
            image,
            scores={"Mass": mass, "Effusion": effusion},
            predicted_labels=labels,
            unfamiliar=image == "d",
        )
        for image, mass, effusion, labels in rows
    ]
    return write_results(tmp_path, results)


def test_sorting_filtering_and_the_threshold(tab, page_url):
    url_schemes = []
    tab.on("request", lambda request: url_schemes.append(request.url.partition(":")[0]))
    tab.goto(page_url)
    assert get_listed_names(tab) == list("acbd")
    tab.select_option("#sort", "doubt")
    assert get_listed_names(tab) == list("bcad")
    tab.select_option("#sort", "score")
    tab.select_option("#finding", label="Mass")
    assert get_listed_names(tab) == list("abcd")
    tab.select_option("#filter", "positive")
    assert get_listed_names(tab) == ["a"]
    set_slider(tab, "#threshold", 0.04)
    assert get_listed_names(tab) == list("abc")
    assert tab.inner_text("#threshold-value") == "0.040, 3 over"
    tab.click("#reset")
    assert get_listed_names(tab) == ["a"]
    tab.select_option("#filter", "unfamiliar")
    assert get_listed_names(tab) == ["d"]
    assert tab.is_visible("#unfamiliar")
    tab.locator("#search").press_sequentially("a1")  # typing is no command
    assert get_listed_names(tab) == []
    assert tab.locator("#picture img").count() == 0
    assert "0 reviewed" in tab.inner_text("#counts")
    assert set(url_schemes) <= {"file", "data"}


def test_overlay_covers_the_evidence_and_follows_class_and_opacity(tab, page_url):
    tab.goto(page_url)
    gray = [PREVIEW_GRAY] * 3
    top_right = (0.85, 0.15)
    bottom_left = (0.15, 0.85)
    assert get_screen_color(tab, *top_right) == [157, 60, 30]
    assert get_screen_color(tab, *bottom_left) == gray
    picture, box = tab.locator(".stack").bounding_box(), tab.locator(".box").bounding_box()
    assert (box["x"] - picture["x"]) / picture["width"] == pytest.approx(2 / 3, abs=0.01)
    assert picture["width"] / picture["height"] == pytest.approx(1.5, abs=0.01)
    press_keys(tab, "ArrowRight")
    assert tab.is_visible("#map-caution")
    set_slider(tab, "#overlay-opacity", 1)
    assert get_screen_color(tab, *top_right) == gray
    assert get_screen_color(tab, *bottom_left) == [255, 60, 0]
    press_keys(tab, "o")
    assert get_screen_color(tab, *bottom_left) == gray


def test_answers_survive_a_reload_a_second_tab_and_a_moved_threshold(tab, page_url, tmp_path):
    tab.goto(page_url)
    other_tab = tab.context.new_page()
    other_tab.goto(page_url)
    press_keys(tab, "a", "1", "j", "a", "1", "u", "k")  # a and b accepted, c corrected, d undone
    tab.reload()
    assert tab.inner_text("#name") == "b"
    assert get_statuses(tab) == ["accepted", "corrected", "accepted", ""]
    press_keys(other_tab, "End", "2")
    tab.wait_for_selector("text=4 reviewed")
    tab.select_option("#finding", label="Mass")
    set_slider(tab, "#threshold", 0.01)
    rows = load_cohort(save_table(tab, tmp_path), DatasetOptions()).rows
    assert rows["findings"].tolist() == ["Mass", "No Finding", "Effusion|Mass", "Effusion"]
    assert rows["image"].tolist() == [(tmp_path / f"{name}.png").as_posix() for name in "abcd"]


def test_a_review_does_not_transfer_to_a_new_file_of_the_same_name(tab, tmp_path):
    tab.goto(
        write_results(
            tmp_path, [create_result(ResultType.SINGLE_LABEL, "a"), create_result(ResultType.SINGLE_LABEL, "b")]
        )
    )
    press_keys(tab, "a", "a")
    (tmp_path / "b.png").write_text("another patient")
    tab.goto(
        write_results(
            tmp_path,
            [
                create_result(ResultType.SINGLE_LABEL, "new"),
                create_result(ResultType.SINGLE_LABEL, "a"),
                create_result(ResultType.SINGLE_LABEL, "b"),
            ],
        )
    )
    assert get_statuses(tab) == ["", "accepted", ""]


def test_a_storage_failure_is_reported_and_the_table_still_saves(tab, page_url, tmp_path):
    tab.add_init_script("Storage.prototype.setItem = () => { throw new Error('full'); }")
    tab.goto(page_url)
    press_keys(tab, "a")
    assert "will not store" in tab.inner_text("#message")
    assert len(read_saved_rows(save_table(tab, tmp_path))) == 1


def test_html_and_formulas_stay_text(tab, tmp_path):
    names = ["=1+1", HTML_INJECTION, '+,"±"', "__proto__"]
    scores = dict.fromkeys(names, 0.25)
    maps = {HTML_INJECTION: np.ones((2, 2), np.uint8)}
    results = [
        create_result(ResultType.SINGLE_LABEL, name, scores=scores, predicted_labels=[name], maps=maps, notes=[name])
        for name in names
    ]
    tab.goto(write_results(tmp_path, results, Region(1, 2, 30, 40)))
    press_keys(tab, "a")
    tab.wait_for_selector("#picture img")
    assert tab.inner_text("#name") == f"{HTML_INJECTION}, rectangle at 1, 2"
    assert tab.inner_text("#notes").strip() == HTML_INJECTION
    press_keys(tab, "a", "a", "a")
    table = save_table(tab, tmp_path)
    cohort = load_cohort(table, DatasetOptions())
    assert cohort.rows["label"].tolist() == names
    assert set(cohort.rows["patient"]) == {"=P+1"}
    assert cohort.sources[0].crop == (1, 2, 30, 40)
    assert not any(cell[0] in "=+-@" for row in read_saved_rows(table) for cell in row.values())


def test_a_volume_is_normal_only_when_all_its_frames_are(tab, tmp_path):
    tab.goto(
        write_results(
            tmp_path,
            [
                *create_volume_results([1, 2], "whole"),
                *create_volume_results([1, 2], "half"),
                *create_volume_results([9, 1], "ill"),
            ],
        )
    )
    tab.select_option("#sort", "input")
    press_keys(tab, "a", "a", "a", "j", "a")
    assert tab.inner_text("#name") == "ill, frame 2"
    rows = read_saved_rows(save_table(tab, tmp_path))
    assert {row["image"].rpartition("/")[2]: row["label"] for row in rows} == {
        "whole.png": "normal",
        "ill.png": "anomalous",
    }


def test_a_slide_shows_its_mask_and_areas_and_asks_for_no_answer(tab, tmp_path):
    tab.goto(write_results(tmp_path, [create_result(ResultType.SEGMENTATION, files={"mask": "masks/a #1.ome.tif"})]))
    assert get_screen_color(tab, 0.85, 0.15) == [130, 30, 30]
    assert "1.5 mm²" in tab.inner_text("#scores")
    assert tab.get_by_role("link", name="mask").get_attribute("href") == "./masks/a%20%231.ome.tif"
    assert not any(tab.is_visible(control) for control in ("#save", "#accept", "#threshold"))


def test_a_long_list_renders_only_visible_rows(tab, tmp_path):
    case = write_case(tmp_path, 1, create_result(ResultType.MULTILABEL), ImageSource("array", np.zeros(1)), {})
    write_index(tmp_path, ResultType.MULTILABEL, [case | {"image": str(number)} for number in range(10_000)], 0, "job")
    tab.goto((tmp_path / "index.html").as_uri())
    press_keys(tab, "End")
    assert get_listed_names(tab)[-1] == "9999"
    assert tab.locator("*").count() < 300
    assert tab.is_visible("#unreviewable")  # an array has no path


@pytest.mark.usefixtures("in_process_workers")
def test_the_saved_table_is_a_valid_cohort(tab, cohort, tmp_path):
    true_findings = {row["image"]: set(row["findings"].split("|")) for row in read_rows(cohort)[:12]}
    names = list(true_findings)
    for index, name in enumerate(names[:6]):
        pixels = np.asarray(Image.open(cohort.with_name(name)))
        write_dicom(tmp_path / "scans" / name, pixels, PatientID=f"P{index // 3}")
    for name in names[6:]:
        shutil.copy(cohort.with_name(name), tmp_path / "scans")
    hilum.predict(FIXTURES / "format-1-findings", tmp_path / "scans", tmp_path / "out")
    tab.goto((tmp_path / "out/index.html").as_uri())
    tab.select_option("#sort", "input")
    class_names = tab.eval_on_selector_all("#scores input", "inputs => inputs.map(input => input.ariaLabel)")
    for _ in names:
        expected = true_findings[Path(tab.inner_text("#name")).name]
        incorrect_names = expected.symmetric_difference(get_checked_names(tab))
        keys = [str(digit) for digit, name in enumerate(class_names, 1) if name in incorrect_names]
        if expected == {"No Finding"} and tab.is_visible("#unfamiliar"):
            keys.append("n")
        press_keys(tab, *keys, "a")
    save_table(tab, tmp_path)
    assert "6 of its rows have no patient" in tab.inner_text("#message")

    tab.check("#independent")
    table_path = save_table(tab, tmp_path)
    rows = read_saved_rows(table_path)
    assert [set(row["findings"].split("|")) for row in rows] == list(true_findings.values())
    assert len({row["patient"] for row in rows}) == 2 + 6
    check_result = hilum.check("findings", table_path)
    assert len(check_result.data.cohort.rows) == len(names)
    assert set(check_result.targets.names) == set().union(*true_findings.values()) - {"No Finding"}
