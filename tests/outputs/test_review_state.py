"""The review page records only the answers that the reader gave, and shows no misleading one."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from support.display_results import create_result, create_volume_results
from support.review_page import (
    get_checked_names,
    get_listed_names,
    get_screen_color,
    get_statuses,
    open_page,
    press_keys,
    read_saved_rows,
    save_table,
    set_slider,
    wait_for_picture,
    write_results,
)

from hilum.outputs.display_result import UNFAMILIAR_NOTICE, ResultType
from hilum.outputs.keyboard_shortcuts import assign_digit_shortcuts
from hilum.outputs.overlays import draw_overlay
from hilum.outputs.review_page import is_legacy_page
from hilum.utils.hashing import compute_hash

FINDINGS = [
    create_result(
        ResultType.MULTILABEL,
        "hip",
        scores={"Mass": 1.0, "Effusion": 0.9},
        predicted_labels=["Mass", "Effusion"],
        unfamiliar=True,
    ),
    *(create_result(ResultType.MULTILABEL, name) for name in "abc"),
    create_result(ResultType.MULTILABEL, "d" * 150, scores={"Mass": 0.1, "Effusion": 0.1}, predicted_labels=[]),
]
CONTROL_POSITIONS = """() => [...document.querySelectorAll("button, input, select, #list, #picture")]
    .map((control) => JSON.stringify(control.getBoundingClientRect()))"""


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("review")


@pytest.fixture(scope="module")
def page_url(base_directory):
    return write_results(base_directory / "first", FINDINGS, image_directory=base_directory / "images")


def prompts_before_closing(tab):
    return tab.evaluate("!dispatchEvent(new Event('beforeunload', { cancelable: true }))")


def test_controls_never_move(tab, page_url, tmp_path):
    tab.set_viewport_size({"width": 1024, "height": 700})
    open_page(tab, page_url)
    expected_positions = tab.evaluate(CONTROL_POSITIONS)
    steps = [
        lambda: tab.click("#save"),  # a message
        lambda: press_keys(tab, "End"),  # the unfamiliar image
        lambda: press_keys(tab, "1"),
        lambda: press_keys(tab, "k", "ArrowRight"),  # a long name, and the caution for an absent finding
        lambda: tab.select_option("#finding", label="Mass"),
        lambda: set_slider(tab, "#threshold", 0.95),
        lambda: save_table(tab, tmp_path),
    ]
    for step in steps:
        step()
        assert tab.evaluate(CONTROL_POSITIONS) == expected_positions


def test_an_unfamiliar_image_is_listed_separately_with_no_verdict(tab, page_url, base_directory, tmp_path):
    open_page(tab, page_url)
    assert get_listed_names(tab)[-1] == tab.inner_text(".group-heading + .row > :first-child") == "hip"
    press_keys(tab, "End", "ArrowRight", "a", "1", "1")  # neither skipping nor unchecking calls it normal
    assert get_checked_names(tab) == []
    assert tab.inner_text("#unfamiliar") == UNFAMILIAR_NOTICE
    assert tab.locator(".box, .heat-map, .answer").count() == 0
    assert get_statuses(tab)[-1] == ""
    for case_filter in ("positive", "negative"):
        tab.select_option("#filter", case_filter)
        assert "hip" not in get_listed_names(tab)
    tab.select_option("#filter", "unfamiliar")
    tab.click("#negative")
    assert [row["findings"] for row in read_saved_rows(save_table(tab, tmp_path))] == ["No Finding"]
    assert [path.name for path in (base_directory / "first").glob("*/*-hip*")] == ["000001-hip.jpg"]


def test_a_digit_selects_the_grade_of_that_number(tab, tmp_path):
    scores = dict.fromkeys("01234", 0.2)
    open_page(
        tab,
        write_results(
            tmp_path,
            [create_result(ResultType.SINGLE_LABEL, name, scores=scores, predicted_labels=["4"]) for name in "ab"],
        ),
    )
    press_keys(tab, "2", "j", "0", "5")
    assert [row["label"] for row in read_saved_rows(save_table(tab, tmp_path))] == ["2", "0"]


@pytest.mark.parametrize(
    ("class_names", "expected"),
    [
        ("KL0|KL1|KL2", "0|1|2"),
        ("Grade 2|Grade 3|Grade 10", "2|3|"),
        ("0.0|0.5|1.0", "0||1"),
        ("negative|1+|2+|3+", "0|1|2|3"),
        ("normal|I|II|IV", "0|1|2|4"),
        ("1|2a|2b|3", "1|||3"),
        ("-1|0|1", "|0|1"),
        ("3+3|3+4|4+3", "||"),
        ("COVID-19|Infiltration|IV line|Mass|Nodule", "1|2|3|4|5"),
        ("(-)|(+)|(++)", "1|2|3"),
    ],
)
def test_digit_shortcuts_follow_numbered_names(class_names, expected):
    assert assign_digit_shortcuts(class_names.split("|")) == expected.split("|")


def test_typing_in_a_dropdown_changes_only_the_dropdown(tab, page_url):
    open_page(tab, page_url)
    press_keys(tab, "a")
    tab.click("#name")
    for selector, text, expected in [("#finding", "Mass 1xn", "0"), ("#filter", "Unfamiliar", "unfamiliar")]:
        tab.locator(selector).press_sequentially(text)
        assert tab.input_value(selector) == expected
    tab.select_option("#filter", "all")
    assert get_statuses(tab) == ["accepted", "", "", "", ""]
    press_keys(tab, "Escape", "j", "a")
    assert "2 reviewed" in tab.inner_text("#counts")


def test_one_gesture_gives_one_answer_and_undo_reverts_the_last(tab, page_url):
    open_page(tab, page_url)
    tab.dblclick("#accept", delay=30)
    assert get_statuses(tab)[:3] == ["accepted", "", ""]
    assert tab.inner_text("#name") == "b"
    press_keys(tab, "u")
    assert get_statuses(tab)[:3] == [""] * 3
    assert tab.inner_text("#name") == "a"
    for key in ("Enter", "a"):
        for _ in range(4):
            wait_for_picture(tab)
            tab.keyboard.down(key)
        tab.keyboard.up(key)
    tab.get_by_label("Effusion", exact=True).dblclick()
    assert get_statuses(tab)[:4] == ["accepted", "accepted", "corrected", ""]
    assert get_checked_names(tab) == ["Mass", "Effusion"]
    tab.select_option("#filter", "unfamiliar")  # hides the images that undo returns to
    press_keys(tab, "u", "u")
    assert get_statuses(tab)[:3] == ["accepted", "", ""]
    assert tab.inner_text("#name") == "b"


def test_an_image_that_is_not_displayed_takes_no_answer(tab, base_directory, page_url, tmp_path):
    shutil.copytree(base_directory / "first", tmp_path / "copy")
    (tmp_path / "copy/index_files/000002.js").unlink()
    shutil.copy(tmp_path / "copy/index_files/000004.js", tmp_path / "copy/index_files/000003.js")
    tab.goto((tmp_path / "copy/index.html").as_uri())
    for reason in ("picture is missing", "have been replaced"):
        tab.get_by_text(reason).wait_for()
        tab.get_by_label("Effusion", exact=True).click(force=True)
        tab.keyboard.type("a1n")
        assert not any(get_statuses(tab))
        assert get_checked_names(tab) == ["Mass"]
        tab.keyboard.press("j")


def test_a_moved_threshold_is_announced_until_it_is_reset(tab, page_url):
    open_page(tab, page_url)
    tab.select_option("#finding", label="Mass")
    set_slider(tab, "#threshold", 1)
    tab.select_option("#finding", label="Any")
    tab.reload()
    assert "Mass 1.000 (the model's is 0.500)" in tab.inner_text("#threshold-notice")
    assert get_checked_names(tab) == []
    assert tab.inner_text("#proposal") == "Model: Mass"
    assert tab.inner_text("#checked-answer") == "Ticked: No finding"
    tab.click("#reset")
    assert get_checked_names(tab) == ["Mass"]
    assert not tab.is_visible("#threshold-notice")


def test_results_directories_keep_their_own_answers(tab, base_directory, page_url, tmp_path):
    open_page(tab, page_url)
    press_keys(tab, "a", "a")
    shutil.copytree(base_directory / "first", tmp_path / "second")
    open_page(tab, (tmp_path / "second/index.html").as_uri())
    assert not any(get_statuses(tab))
    press_keys(tab, "2")
    tab.click("#import")  # as after moving a directory
    assert get_statuses(tab)[:3] == ["corrected", "accepted", ""]
    tab.click("#clear")
    open_page(tab, page_url)
    assert get_statuses(tab)[:3] == ["accepted", "accepted", ""]


def test_answers_of_release_0_2_1_go_to_the_page_that_replaced_its_page(tab, base_directory, page_url, tmp_path):
    path = (base_directory / "images/b.png").resolve()
    key_parts = path, path.stat().st_size, path.stat().st_mtime_ns, None, None, "several", ["Mass", "Effusion"]
    legacy_entry = f"hilum:{compute_hash(*key_parts)[:16]}"
    (tmp_path / "old.html").write_text(
        f"<script>function recallReviews() {{}} localStorage['{legacy_entry}'] = '[1]'</script>"
    )
    assert is_legacy_page(tmp_path / "old.html")
    assert not is_legacy_page(base_directory / "first/index.html")
    tab.goto((tmp_path / "old.html").as_uri())

    open_page(tab, page_url)
    assert not any(get_statuses(tab))
    assert tab.inner_text("#import-source") == "1 from hilum 0.2.1"
    assert "Import" in tab.inner_text("#message")
    open_page(
        tab, write_results(tmp_path, FINDINGS, image_directory=base_directory / "images", replaces_legacy_page=True)
    )
    tab.reload()
    press_keys(tab, "j")
    assert get_statuses(tab)[:3] == ["", "corrected", ""]
    assert get_checked_names(tab) == ["Effusion"]
    tab.click("#clear")
    tab.reload()
    assert not any(get_statuses(tab))
    assert tab.evaluate("name => localStorage[name]", legacy_entry) == "[1]"


def test_an_incomplete_volume_is_reported_and_unsaved_answers_prompt(tab, tmp_path):
    outlier = create_result(ResultType.ANOMALY, "outlier", unfamiliar=True)
    open_page(
        tab,
        write_results(
            tmp_path,
            [*create_volume_results([3.5, 3.5], "whole"), *create_volume_results([3, 3, 1, 3], "partial"), outlier],
        ),
    )
    assert tab.get_attribute("#threshold", "max") == "4"
    assert not prompts_before_closing(tab)
    press_keys(tab, *"aaaaa")
    assert len(read_saved_rows(save_table(tab, tmp_path))) == 1
    assert "partial (3 of 4 frames reviewed; next is frame 3)" in tab.inner_text("#message")
    with tab.expect_event("dialog", lambda dialog: dialog.type == "beforeunload"):
        tab.reload()
    assert "3 unsaved" in tab.inner_text("#counts")
    press_keys(tab, "a")
    assert len(read_saved_rows(save_table(tab, tmp_path))) == 2
    assert not prompts_before_closing(tab)
    press_keys(tab, "k")
    tab.click("#clear")
    assert prompts_before_closing(tab)


def test_a_heat_map_has_its_color_bar_and_the_colors_of_the_saved_picture(tab, tmp_path):
    result = replace(create_result(ResultType.MULTILABEL), preview=np.full((60, 90, 3), (0, 220, 0), np.uint8))
    open_page(tab, write_results(tmp_path, [result]))
    assert get_screen_color(tab, 0.85, 0.15) == draw_overlay(result, "Mass")[9, 76].tolist()
    assert "not a probability" in tab.inner_text("#color-bar")
    press_keys(tab, "ArrowRight")
    assert tab.locator(".box").count() == 0
    assert tab.is_visible("#map-caution")
