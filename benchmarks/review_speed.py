"""The latency of the review page in Chromium, with 10,000 synthetic results of 14 findings.

    python benchmarks/review_speed.py

Each measurement ends when the browser has drawn the next frame.
"""

import shutil
import time

import numpy as np
from common import WORK_DIRECTORY, exit_on_missed_targets
from playwright.sync_api import sync_playwright

from hilum.io.geometry import Region
from hilum.io.image_source import ImageSource
from hilum.outputs.display_result import Box, DisplayResult, ResultType
from hilum.outputs.review_page import write_case, write_index
from hilum.synthetic.chest import draw_chest

IMAGE_COUNT = 10_000
CLASS_NAMES = [f"Finding {index}" for index in range(14)]
THRESHOLD = 0.3
REPEAT_COUNT = 9
MAX_LOAD_SECONDS = 2
MAX_ACTION_MILLISECONDS = 100
OUTPUT_DIRECTORY = WORK_DIRECTORY / "review"
TIMING_SCRIPT = """async () => {
    const startTime = performance.now();
    %s;
    while (!document.querySelector("#picture img")) await new Promise((resolve) => setTimeout(resolve));
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    return performance.now() - startTime;
}"""
ACTION_SCRIPTS = {
    "sort by doubt": "getElement('sort').value = 'doubt'; getElement('sort').oninput()",
    "filter": "getElement('filter').value = 'positive'; getElement('filter').oninput()",
    "switch finding": "getElement('finding').value = Math.floor(Math.random() * 14); getElement('finding').oninput()",
    "move the threshold": "getElement('threshold').value = Math.random() / 2; getElement('threshold').oninput()",
    "accept and step": "document.body.dispatchEvent(new KeyboardEvent('keydown', { key: 'a', bubbles: true }))",
    "scroll": "getElement('list').scrollTop = Math.random() * getElement('rows').offsetHeight",
}


def write_review_page():
    """Write a page on which every case has different scores, and a copy of the same view script."""
    rng = np.random.default_rng(0)
    result = DisplayResult(
        image="scan",
        width=1024,
        height=1024,
        unfamiliar=False,
        result_type=ResultType.MULTILABEL,
        scores=dict.fromkeys(CLASS_NAMES, 0.0),
        thresholds=dict.fromkeys(CLASS_NAMES, THRESHOLD),
        region=Region(0, 0, 1024, 1024),
        preview=np.uint8(draw_chest(rng, 448, 448).pixels * 255),
        maps={name: rng.integers(0, 255, (16, 16), np.uint8) for name in CLASS_NAMES},
        boxes=[Box(name, 100, 200, 300, 400, 0.5) for name in CLASS_NAMES],
    )
    template_case = write_case(OUTPUT_DIRECTORY, 1, result, ImageSource("scan", np.zeros(1)), {})
    view_script = (OUTPUT_DIRECTORY / "index_files/000001.js").read_text()
    all_scores = rng.beta(1, 6, (IMAGE_COUNT, len(CLASS_NAMES))).round(6).tolist()
    cases = []
    for number, row_scores in enumerate(all_scores, 1):
        key = f"{number:016}"
        image = f"/archive/radiographs/2024/{number:08}.dcm"
        scores = dict(zip(CLASS_NAMES, row_scores, strict=True))
        overrides = {
            "name": f"{number:06}",
            "image": image,
            "key": key,
            "row": {"image": image, "patient": f"P{number}"},
            "scores": scores,
            "answer": [name for name, score in scores.items() if score >= THRESHOLD],
        }
        cases.append(template_case | overrides)
        script_path = OUTPUT_DIRECTORY / f"index_files/{number:06}.js"
        script_path.write_text(view_script.replace('"key": null', f'"key": "{key}"'))
    write_index(OUTPUT_DIRECTORY, ResultType.MULTILABEL, cases, 0, "benchmark")


def main():
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    write_review_page()
    page_path = (OUTPUT_DIRECTORY / "index.html").resolve()
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"]).new_page()
        start_time = time.perf_counter()
        page.goto(page_path.as_uri())
        page.wait_for_selector("#picture img")
        load_seconds = time.perf_counter() - start_time
        print(f"{IMAGE_COUNT:,} images: {page_path.stat().st_size / 1e6:.1f} MB, loaded in {load_seconds:.2f} s")
        targets_met = {"loading": load_seconds < MAX_LOAD_SECONDS}
        for name, script in ACTION_SCRIPTS.items():
            milliseconds = np.median([page.evaluate(TIMING_SCRIPT % script) for _ in range(REPEAT_COUNT)])
            print(f"{name}: {milliseconds:.0f} ms")
            targets_met[name] = milliseconds < MAX_ACTION_MILLISECONDS
        assert f"{REPEAT_COUNT} reviewed" in page.inner_text("#counts")
    shutil.rmtree(OUTPUT_DIRECTORY)
    exit_on_missed_targets(targets_met)


if __name__ == "__main__":
    main()
