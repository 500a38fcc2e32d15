"""Pull and push against a real Orthanc, and the validation of their arguments."""

import base64
import logging
import shutil
import threading
from collections import Counter, defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pydicom
import pytest
import requests
from pydicom import Dataset, uid
from support import orthanc
from support.common import FIXTURES, read_rows, run_hilum
from support.display_results import create_result, write_dicom, write_result_objects

import hilum
from hilum import Refusal
from hilum.outputs.display_result import ResultType
from hilum.pacs import Pushed, pull, push
from hilum.pacs import client as pacs_client
from hilum.pacs.client import PASSWORD_VARIABLE, TOKEN_VARIABLE, USER_VARIABLE, validate_uid
from hilum.synthetic.hospital import write_hospital

needs_orthanc = pytest.mark.skipif(not orthanc.is_available(), reason="Orthanc or network namespaces are absent")

TRUNCATE = "truncate"
JSON_HEADERS = {"Content-Type": "application/dicom+json"}


@pytest.fixture(autouse=True)
def configure_client(monkeypatch):
    monkeypatch.setenv(USER_VARIABLE, orthanc.USER)
    monkeypatch.setenv(PASSWORD_VARIABLE, orthanc.PASSWORD)
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    monkeypatch.setattr(pacs_client, "RETRY_DELAYS", (0, 0))


class OrthancServer:
    """Accesses Orthanc through its native REST API, which hilum does not use."""

    def __init__(self, base_url, rest_client):
        self.base_url = base_url
        self.url = f"{base_url}/dicom-web"
        self.rest_client = rest_client

    def upload_directory(self, directory):
        for path in directory.rglob("*.dcm"):
            self.rest_client.post("/instances", content=path.read_bytes()).raise_for_status()

    def get_count(self, level):
        return self.rest_client.get("/statistics").json()[f"Count{level}"]

    def list_modalities(self):
        """Return the sorted modalities of each study's series, by study UID."""
        studies = self.rest_client.get("/studies?expand").json()
        study_uids = {study["ID"]: study["MainDicomTags"]["StudyInstanceUID"] for study in studies}
        modalities = defaultdict(list)
        for series in self.rest_client.get("/series?expand").json():
            modalities[study_uids[series["ParentStudy"]]].append(series["MainDicomTags"]["Modality"])
        return {study_uid: sorted(values) for study_uid, values in modalities.items()}


@contextmanager
def start_server(storage_directory, **settings):
    storage_directory.mkdir(exist_ok=True)
    credentials = orthanc.USER, orthanc.PASSWORD
    with (
        orthanc.run_orthanc(storage_directory, **settings) as base_url,
        httpx.Client(base_url=base_url, auth=credentials, trust_env=False, timeout=120) as rest_client,
    ):
        yield OrthancServer(base_url, rest_client)


@contextmanager
def start_proxy(server, intercept):
    """Yield the URL of a proxy for `server`.

    `intercept(method, path)` returns None to forward the request, TRUNCATE to forward half of the response, or a
    (status code, headers, body) to send instead.
    """

    class ProxyHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            request_body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            action = intercept(self.command, self.path)
            status_code, headers, body = self.forward_request(request_body) if action in (None, TRUNCATE) else action
            self.send_response(status_code)
            for name, value in [*headers.items(), ("Content-Length", len(body))]:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if action == TRUNCATE else body)

        def do_POST(self):
            self.do_GET()

        def forward_request(self, body):
            headers = {name: self.headers[name] for name in ("Accept", "Content-Type") if name in self.headers}
            response = server.rest_client.request(self.command, self.path, content=body, headers=headers)
            return response.status_code, {"Content-Type": response.headers["Content-Type"]}, response.content

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}/dicom-web"
        finally:
            proxy.shutdown()


def write_report(path, image, text, sop_class_uid=uid.BasicTextSRStorage):
    item = Dataset()
    item.update({"RelationshipType": "CONTAINS", "ValueType": "TEXT", "TextValue": text})
    report = Dataset()
    report.update({name: image.get(name) for name in ("StudyInstanceUID", "StudyDate", "PatientID", "AccessionNumber")})
    report.update({"SOPClassUID": sop_class_uid, "Modality": "SR", "ValueType": "CONTAINER", "ContentSequence": [item]})
    report.SeriesInstanceUID = uid.generate_uid()
    report.SOPInstanceUID = uid.generate_uid()
    report.ensure_file_meta()
    report.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    report.save_as(path, enforce_file_format=True)


def write_results(source_path, output_directory):
    results = [create_result(ResultType.SINGLE_LABEL)]
    datasets, _ = write_result_objects(source_path, results, output_directory=output_directory)
    return [Path(dataset.filename) for dataset in datasets]


def list_study_numbers(directory):
    return sorted(int(path.name.rpartition(".")[2]) for path in directory.iterdir())


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """Chest studies on the 1st to the 12th, each with a report; a knee, a CT of nine slices, and a dose record."""
    directory = tmp_path_factory.mktemp("studies")
    for day in range(1, 13):
        image = write_dicom(
            directory / f"chest{day}.dcm",
            Modality="DX" if day % 2 else "CR",
            PatientID=f"P{day}",
            StudyInstanceUID=f"1.2.{day}",
            StudyDate=f"202401{day:02}",
            BodyPartExamined="CHEST",
        )
        write_report(directory / f"report{day}.dcm", image, "No effusion.")
    write_report(directory / "dose.dcm", image, "3 mGy", uid.XRayRadiationDoseSRStorage)
    write_dicom(directory / "knee.dcm", StudyInstanceUID="1.2.20", StudyDate="20240105", BodyPartExamined="KNEE")
    series = {"StudyInstanceUID": "1.2.21", "SeriesInstanceUID": "1.3", "StudyDate": "20240106", "Modality": "CT"}
    for index in range(9):
        write_dicom(directory / f"ct{index}.dcm", BodyPartExamined="CHEST", **series)
    return directory


@pytest.fixture(scope="module")
def read_only_server(study_directory, tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("orthanc")) as server:
        server.upload_directory(study_directory)
        yield server


@needs_orthanc
@pytest.mark.usefixtures("in_process_workers")
def test_pull_label_predict_and_push_round_trip(tmp_path):
    study_count = 12
    write_hospital(tmp_path / "hospital", study_count)
    for row in read_rows(tmp_path / "hospital/reports.csv"):
        image_path = tmp_path / f"hospital/dicom/{row['accession_number']}.dcm"
        write_report(image_path.with_suffix(".sr.dcm"), pydicom.dcmread(image_path), row["report"])
    data_directory = tmp_path / "data"
    results_directory = tmp_path / "results"
    with start_server(tmp_path / "orthanc") as server:
        server.upload_directory(tmp_path / "hospital")
        patient_count = server.get_count("Patients")
        filters = ["--modality", "CR", "--body-part", "chest"]
        process = run_hilum("pacs", "pull", server.url, "--out", data_directory, *filters)
        assert process.returncode == 0
        assert f"{study_count} images and {study_count} reports" in process.stderr
        labels = hilum.label(
            data_directory / "reports", data_directory / "labels.csv", images=data_directory / "images"
        )
        assert labels.reports == labels.images == study_count
        assert len(hilum.check("findings", data_directory / "labels.csv").data.cohort.rows) == study_count

        study_paths = sorted((data_directory / "images").iterdir())
        predicted_paths = study_paths[:6]
        hilum.predict(FIXTURES / "format-1-findings", predicted_paths, results_directory, dicom=True, table_only=True)
        assert run_hilum("pacs", "push", server.url, results_directory).returncode == 0
        expected_modalities = {path.name: ["CR", "SR"] for path in study_paths}
        for path, row in zip(predicted_paths, read_rows(results_directory / "predictions.csv"), strict=True):
            has_heat_map = row["findings"] and row["unfamiliar"] == "False"
            expected_modalities[path.name] = ["CR", "OT", *(["SEG"] if has_heat_map else []), "SR", "SR"]
        assert any("SEG" in modalities for modalities in expected_modalities.values())
        assert server.list_modalities() == expected_modalities
        assert server.get_count("Patients") == patient_count

        object_count = len(list((results_directory / "for-pacs").iterdir()))
        assert push(server.url, results_directory) == Pushed(stored=0, already_there=object_count, failures=[])
        assert server.get_count("Instances") == 2 * study_count + object_count
        summary = pull(server.url, data_directory)  # the pushed objects must not return as images or reports
        assert summary.images == summary.reports == study_count
        assert summary.fetched == 0
    shutil.copytree(results_directory / "for-pacs", data_directory / "more")  # nor count in another kind of export
    labels = hilum.label(data_directory, tmp_path / "all.csv", images=data_directory)
    assert labels.reports == labels.images == study_count


@needs_orthanc
def test_pull_filters_by_modality_body_part_and_date(read_only_server, study_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(pacs_client, "PAGE_SIZE", 2)
    url = read_only_server.url
    summary = pull(url, tmp_path, modality="cr,DX", body_part="chest", since="2024-01-03", until="2024-01-12")
    assert summary.failures == []
    assert summary.studies == summary.images == summary.reports == 10
    assert list_study_numbers(tmp_path / "images") == list_study_numbers(tmp_path / "reports") == list(range(3, 13))
    [pulled_path] = (tmp_path / "images/1.2.3").iterdir()
    assert pydicom.dcmread(pulled_path) == pydicom.dcmread(study_directory / "chest3.dcm")

    summary = pull(url, tmp_path, until="2024-01-06")
    assert summary.images == 6 + 1 + 9
    assert summary.fetched == 2 * 2 + 1 + 9


@needs_orthanc
def test_silent_result_limit_loses_nothing_unreported(study_directory, tmp_path):
    with start_server(tmp_path / "orthanc", LimitFindResults=4, LimitFindInstances=4) as server:
        server.upload_directory(study_directory)
        summary = pull(server.url, tmp_path / "out", modality=["CR", "DX", "CT"])
        assert list_study_numbers(tmp_path / "out/images") == [*range(1, 13), 20, 21]
        assert [failure.image for failure in summary.failures] == ["series 1.3"]

        for index in range(6):
            write_dicom(tmp_path / f"same-day/{index}.dcm", StudyDate="20240103")
        server.upload_directory(tmp_path / "same-day")
        [failure] = pull(server.url, tmp_path / "out", modality="CR").failures
        assert failure.image == "studies of 2024-01-03"


@needs_orthanc
def test_transient_errors_are_retried(read_only_server, tmp_path):
    attempt_counts = Counter()

    def fail_twice(_, path):
        attempt_counts[path] += 1
        return {1: (503, {"Retry-After": "0"}, b""), 2: TRUNCATE}.get(attempt_counts[path])

    with start_proxy(read_only_server, fail_twice) as url:
        summary = pull(url, tmp_path, until="2024-01-02")
    assert summary.failures == []
    assert summary.fetched == 4


@needs_orthanc
def test_interrupted_pull_resumes_and_failed_instance_is_isolated(read_only_server, tmp_path):
    retrieved_paths = []
    phase = "outage"

    def intercept_request(_, path):
        is_retrieval = "/instances/" in path
        is_last_study = "/1.2.12/" in path
        if phase == "outage" and (len(retrieved_paths) >= 7 or is_last_study):
            return 502, {}, b""
        if phase == "truncated study" and is_last_study and is_retrieval:
            return TRUNCATE
        if is_retrieval:
            retrieved_paths.append(path)
        return None

    filters = {"modality": "CR,DX", "body_part": "CHEST"}
    with start_proxy(read_only_server, intercept_request) as url:
        with pytest.raises(Refusal, match=r"502.*resumes"):
            pull(url, tmp_path, **filters)
        assert len(list(tmp_path.rglob("*.dcm"))) == len(retrieved_paths) < 24
        phase = "truncated study"
        assert pull(url, tmp_path, **filters).images == 11
        assert len(read_rows(tmp_path / "failures.csv")) == 2
        phase = "healthy"
        assert pull(url, tmp_path, **filters).fetched == 2
    assert len(retrieved_paths) == len(set(retrieved_paths)) == 24


@needs_orthanc
def test_server_that_ignores_the_offset_is_refused(read_only_server, tmp_path, monkeypatch):
    monkeypatch.setattr(pacs_client, "PAGE_SIZE", 2)
    first_page = 200, JSON_HEADERS, read_only_server.rest_client.get("/dicom-web/series?limit=2").content
    with start_proxy(read_only_server, lambda *_: first_page) as url, pytest.raises(Refusal, match="only the first 2"):
        pull(url, tmp_path)


@needs_orthanc
def test_push_skips_mismatched_and_truncated_objects(study_directory, tmp_path):
    write_dicom(tmp_path / "unknown.dcm", StudyInstanceUID="1.9")
    write_dicom(tmp_path / "renamed.dcm", StudyInstanceUID="1.2.2", PatientID="anon")
    for name in ("unknown", "renamed"):
        write_results(tmp_path / f"{name}.dcm", tmp_path / name)
    write_results(study_directory / "chest3.dcm", tmp_path / "valid")
    for path in write_results(study_directory / "chest1.dcm", tmp_path / "truncated"):
        path.write_bytes(path.read_bytes()[:-30])
    expected_reasons = {"unknown": "--new-studies", "renamed": "another patient", "truncated": "it is truncated"}
    rejection = 202, JSON_HEADERS, b'{"00081198": {"vr": "SQ", "Value": [{}]}}'

    with start_server(tmp_path / "orthanc") as server:
        server.upload_directory(study_directory)
        instance_count = server.get_count("Instances")
        for name, expected_reason in expected_reasons.items():
            failures = push(server.url, tmp_path / name).failures
            assert len(failures) == 3
            assert all(expected_reason in failure.reason for failure in failures)
        with start_proxy(server, lambda method, _: rejection if method == "POST" else None) as url:
            assert len(push(url, tmp_path / "valid").failures) == 3
        with pytest.raises(Refusal, match="no DICOM results"):
            push(server.url, study_directory)  # source images are never sent
        assert server.get_count("Instances") == instance_count
        assert push(server.url, tmp_path / "unknown", new_studies=True).stored == 3


@needs_orthanc
def test_credentials_appear_in_no_log_message_or_file(read_only_server, tmp_path, monkeypatch, caplog):
    url = read_only_server.url
    with caplog.at_level(logging.DEBUG):
        pull(url, tmp_path, until="2024-01-01")
    assert "GET" in caplog.text
    file_contents = [path.read_text("latin-1") for path in tmp_path.rglob("*") if path.is_file()]

    monkeypatch.setenv(PASSWORD_VARIABLE, f"{orthanc.PASSWORD}?")
    process = run_hilum("pacs", "pull", url, "--out", tmp_path)
    assert process.returncode == 2
    assert PASSWORD_VARIABLE in process.stderr
    credentials = f"{orthanc.USER}:{orthanc.PASSWORD}"
    with pytest.raises(Refusal, match="must not contain credentials") as refusal:
        pull(url.replace("//", f"//{credentials}@"), tmp_path)

    all_output = "".join([caplog.text, *file_contents, process.stderr, process.stdout, str(refusal.value)])
    assert orthanc.PASSWORD not in all_output
    assert base64.b64encode(credentials.encode()).decode()[:20] not in all_output


@needs_orthanc
def test_wrong_url_and_redirect_are_refused(read_only_server, tmp_path):
    with pytest.raises(Refusal, match="ends in /dicom-web"):
        pull(f"{read_only_server.base_url}/elsewhere", tmp_path)
    redirect = 307, {"Location": read_only_server.url}, b""
    with start_proxy(read_only_server, lambda *_: redirect) as url, pytest.raises(Refusal, match="redirects"):
        pull(url, tmp_path)
    assert not list(tmp_path.iterdir())


def test_token_is_sent_as_bearer_and_never_quoted(monkeypatch):
    monkeypatch.delenv(USER_VARIABLE)
    monkeypatch.delenv(PASSWORD_VARIABLE)
    monkeypatch.setenv(TOKEN_VARIABLE, "sesame\n")
    request = requests.Request("GET", "http://localhost", auth=pacs_client._create_authenticator()).prepare()
    assert request.headers["Authorization"] == "Bearer sesame"
    monkeypatch.setenv(TOKEN_VARIABLE, "open\nsesame")
    with pytest.raises(Refusal, match=TOKEN_VARIABLE) as refusal:
        pacs_client._create_authenticator()
    assert "sesame" not in str(refusal.value)


@pytest.mark.parametrize("text", ["", "..", "../1.2", "1.2/3", "1.2?x=1", "1\\2"])
def test_uid_with_path_syntax_is_rejected(text):
    with pytest.raises(hilum.Unreadable, match="is not a UID"):
        validate_uid(text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"since": "01/02/2024"}, "not a date"),
        ({"since": "2024-02-01", "until": "2024-01-01"}, "Swap"),
        ({"modality": "CR&limit=1"}, "not a DICOM term"),
        ({}, "not a DICOMweb address"),
    ],
)
def test_invalid_query_is_refused_before_connecting(options, message, tmp_path):
    with pytest.raises(Refusal, match=message):
        pull("no address", tmp_path, **options)
