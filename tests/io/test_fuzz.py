"""Mutation fuzzing of hilum's parsers: each input is read or rejected, and no rejection hides a program error.

For a longer run: HILUM_FUZZ=20000 python -m pytest tests/io/test_fuzz.py
"""

import io
import json
import os
import random
import re
import traceback
from functools import cache, partial

import numpy as np
import pytest
import tifffile
from support.dicom_files import create_dataset

import hilum
from hilum.data.cohort import load_cohort
from hilum.data.options import DatasetOptions
from hilum.data.subgroups import find_subgroups
from hilum.inference.preprocessing import Preprocessing, preprocess_image
from hilum.io.annotations import read_annotations
from hilum.io.geometry import Region
from hilum.io.image_source import ImageSource
from hilum.io.slides.slide import Slide, SlideGeometry
from hilum.labeler.pipeline import ReportLabeler
from hilum.labeler.vocabulary import load_vocabulary
from hilum.tasks.findings.true_boxes import read_boxes
from hilum.tasks.registry import get_task
from hilum.tasks.tissue.annotations import PolygonReader
from hilum.tasks.tissue.targets import read_class_table
from hilum.utils.errors import summarize_exception
from hilum.utils.read_errors import is_program_error

MUTANT_COUNT = int(os.environ.get("HILUM_FUZZ", 80))
EDGE_CASE_NUMBERS = ["-1", "0", "0.5", "1e999", "nan", "9" * 30, "9" * 5000, "²", "٣"]
EDGE_CASE_WORDS = ["", "null", "true", "[]", "{}", "=1", "İ", "ß"]
EDGE_CASE_TOKENS = [*EDGE_CASE_NUMBERS, *EDGE_CASE_WORDS, *" -\0\n\"',;|()[]\\±+\u200b*?:."]
EDGE_CASE_BYTES = [0, 1, 2, 128, 255]
# Python and NumPy raise ValueError, the type of malformed input, for these defects.
DEFECT_MESSAGE = re.compile(r"broadcast|reshape|values to unpack|zero-size|zip\(\)|truth value|empty sequence")

COHORT_CSV = """image,patient,split,label,findings,age,sex,x,y,width,height,mpp
a.png,007,train,(+),Mass|Effusion,57,F,1,2,30,40,0.5
b.png,8,test,(++),No Finding,061Y,male,,,,,
c.png,9,val,(-),Mass,"3,5",,0,0,9.5,9,
"""
SQUARE = [[0, 0], [40, 0], [40, 40], [0, 40], [0, 0]]
FEATURE = {
    "geometry": {"type": "Polygon", "coordinates": [SQUARE, [[5, 5], [9, 5], [9, 9]]]},
    "properties": {"objectType": "annotation", "classification": {"name": "Tumor", "color": [1, 2, 3]}},
}
GEOJSON = {"features": [FEATURE, FEATURE | {"id": "cell"}]}
COORDINATES = "".join(f'<Coordinate Order="{index}" X="{x}" Y="{y}"/>' for index, (x, y) in enumerate(SQUARE))
ASAP_XML = f"""<ASAP_Annotations><Annotation Type="Spline" PartOfGroup="a">{COORDINATES}</Annotation>
<Group Name="a" Color="#ff0000"/></ASAP_Annotations>"""
VERTICES = f"<Vertices>{COORDINATES.replace('Coordinate', 'Vertex')}</Vertices>"
IMAGESCOPE_XML = f"""<Annotations><Annotation Name="a" LineColor="255"><Regions><Region Type="0">{VERTICES}</Region>
<Region Type="2" NegativeROA="1">{VERTICES}</Region></Regions></Annotation></Annotations>"""
REPORT = "HISTORY: mass?\nFINDINGS: No effusion or edema, but the heart is enlarged.\nIMPRESSION: 1. Possible nodule."
REPORTS_JSONL = json.dumps({"id": 1, "findings": REPORT}) + '\n{"id": "2", "impression": "Mass"}'
VOCABULARY = 'ignore = ["a b"]\n[findings.Tear]\nterms = ["(torn|tear) root"]\nsites = ["acl"]\nabnormal = ["lax"]'


def read_cohort(task_name, path):
    options = DatasetOptions()
    cohort = load_cohort(path, options)
    find_subgroups(cohort, [])
    targets = get_task(task_name).create_target_reader(options).read_targets(cohort)
    assert len(targets.values) == len(cohort.sources)


def rasterize_annotations(path):
    bounds = Region(0, 0, 50, 50)
    geometry = SlideGeometry(50, 50, (1, 1), bounds, bounds)
    reader = PolygonReader(path, geometry)
    assert sum(reader.count_class_pixels().values()) <= 50 * 50 + 1
    reader.read_labels(geometry.get_grid(1), bounds, ["a", "tumor"])


@cache
def get_labeler():
    return ReportLabeler(load_vocabulary())


def read_network_input(path):
    image = preprocess_image(ImageSource("", path), Preprocessing(32, 32, 1, stretch=True), preview=True)
    assert np.isfinite(image.network_input).all()


def encode_dicom():
    pixels = np.arange(36, dtype=np.uint8).reshape(6, 6)
    dataset = create_dataset(pixels, WindowCenter=9, WindowWidth=20, RescaleSlope=2, SOPInstanceUID="1.2.3")
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def encode_tiled_tiff():
    pixels = np.full((20, 20, 3), 99, np.uint8)
    pixels[:8] = 200
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, pixels, tile=(16, 16), compression="jpeg", resolution=(2e4, 2e4))
    return buffer.getvalue()


# For each file name: valid content, and the function that parses the file.
PARSERS = {
    **{
        f"{task}.csv": (COHORT_CSV, partial(read_cohort, task))
        for task in ("findings", "classes", "grades", "anomalies")
    },
    "boxes.csv": ("image,finding,x,y,width,height\na.png,Mass,1,2,3.5,4\n", lambda path: read_boxes(path, None)),
    "legend.csv": ("value,name\n0,none\n1,Tumor\n2.0,Stroma\n", lambda path: read_class_table(path, None)),
    "qupath.geojson": (json.dumps(GEOJSON), rasterize_annotations),
    "asap.xml": (ASAP_XML, rasterize_annotations),
    "imagescope.xml": (IMAGESCOPE_XML, rasterize_annotations),
    "report.txt": (REPORT, lambda path: get_labeler().analyze_report(path.read_text("utf-8"))),
    "reports.csv": (f'report_id,text\n01,"{REPORT}"\n02,No mass.\n', hilum.label),
    "reports.jsonl": (REPORTS_JSONL, hilum.label),
    "gold.csv": ("report_id,Mass,Normal\n0,1,0\n1,-1,\n", lambda path: hilum.label(["Mass."], gold=path)),
    "terms.toml": (VOCABULARY, lambda path: hilum.label(["The ACL is lax, with a torn root."], vocabulary=path)),
    "image.dcm": (encode_dicom(), read_network_input),
    "image.tif": (encode_tiled_tiff(), read_network_input),
    "slide.tif": (encode_tiled_tiff(), lambda path: Slide(ImageSource("", path, mpp=1)).read_thumbnail(16)),
}


def mutate_text(text, rng):
    """Insert or replace tokens at one to three positions."""
    tokens = re.findall(r"[\w.]+|\W", text)
    for _ in range(rng.randint(1, 3)):
        index = rng.randrange(len(tokens))
        replaced_count = rng.choice([0, 1, 1, 3])
        tokens[index : index + replaced_count] = [rng.choice(rng.choice([EDGE_CASE_TOKENS, tokens]))]
    return "".join(tokens).encode()


def mutate_bytes(content, rng):
    mutant = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        mutant[rng.randrange(len(mutant))] = rng.choice(rng.choice([EDGE_CASE_BYTES, content]))
    return bytes(mutant)


def generate_json_mutants(value):
    """Yield valid JSON values in which one node is missing or has another type."""
    yield from (None, 1, "a", [], {}, [[]], [None] * 3, {"a": 1})
    if isinstance(value, dict):
        for key, child in value.items():
            yield {other_key: value[other_key] for other_key in value if other_key != key}
            yield from (value | {key: mutant} for mutant in generate_json_mutants(child))
    elif isinstance(value, list):
        yield from ([mutant, *value[1:]] for mutant in generate_json_mutants(value[0]))


def is_defect(error):
    if isinstance(error, hilum.Refusal | hilum.Unreadable):
        return False
    if is_program_error(error):
        return True
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    caller = [module for module in modules if not module.startswith("numpy")][-1]
    return (caller.startswith("hilum") or caller == __name__) and bool(DEFECT_MESSAGE.search(str(error)))


def try_parse(parse_file, path):
    """Return whether the file is accepted. A rejection must not be a program error that a handler converted."""
    try:
        parse_file(path)
    except (hilum.Refusal, hilum.Unreadable) as rejection:
        original_error = rejection.__context__  # `raise ... from None` keeps it
        # A catch-all handler quotes the error. Other handlers expect it, such as a KeyError for an unknown label.
        if (
            original_error
            and f"({summarize_exception(original_error)})" in str(rejection)
            and is_defect(original_error)
        ):
            raise AssertionError(f"a program error was reported as invalid input: {rejection}") from original_error
        return False
    return True


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file_name", PARSERS)
def test_mutated_input_is_read_or_rejected(file_name, tmp_path):
    content, parse_file = PARSERS[file_name]
    is_text = isinstance(content, str)
    mutate_content = mutate_text if is_text else mutate_bytes
    path = tmp_path / file_name
    path.write_bytes(content.encode() if is_text else content)
    parse_file(path)
    rng = random.Random(file_name)
    accepted_count = 0
    for _ in range(MUTANT_COUNT):
        path.write_bytes(mutate_content(content, rng))  # after a failure, the file holds the mutant that caused it
        accepted_count += try_parse(parse_file, path)
    assert accepted_count > 0


def test_geojson_with_invalid_structure_is_read_or_rejected(tmp_path):
    path = tmp_path / "qupath.geojson"
    outcomes = set()
    for mutant in generate_json_mutants(GEOJSON):
        path.write_text(json.dumps(mutant))
        outcomes.add(try_parse(read_annotations, path))
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("defective_function", "expected_error"),
    [(lambda *_: {}["key"], KeyError), (lambda *_: np.zeros(3).reshape(2), AssertionError)],
    ids=["KeyError", "shape mismatch"],
)
@pytest.mark.parametrize(
    ("file_name", "target"),
    [
        ("image.dcm", "hilum.io.dicom.images.render_grayscale"),
        ("image.tif", "hilum.io.tiff_images.apply_orientation"),
        ("slide.tif", "hilum.io.slides.tiff._get_segment_location"),
        ("qupath.geojson", "hilum.io.annotations.qupath.create_polygon"),
    ],
)
def test_fuzzer_detects_an_injected_defect(
    file_name, target, defective_function, expected_error, tmp_path, monkeypatch
):
    content, parse_file = PARSERS[file_name]
    path = tmp_path / file_name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    monkeypatch.setattr(target, defective_function)
    with pytest.raises(expected_error):
        try_parse(parse_file, path)
