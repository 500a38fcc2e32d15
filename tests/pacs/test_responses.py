"""Pull and push against a mock PACS, with responses that Orthanc does not give."""

import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import pydicom
import pytest
from pydicom import Dataset, uid
from support.display_results import write_dicom

from hilum import Refusal
from hilum.pacs import client as pacs_client
from hilum.pacs import pull, push
from hilum.pacs.responses import parse_retry_after

FAILED_JSON = json.dumps({"00081198": {"vr": "SQ", "Value": [{"00081197": {"vr": "US", "Value": [0xA700]}}]}})
FAILED_XML = (
    '<?xml version="1.0"?><NativeDicomModel xmlns="http://dicom.nema.org/PS3.19/models/NativeDICOM">'
    '<DicomAttribute tag="00081198" vr="SQ"><Item number="1"><DicomAttribute tag="00081197" vr="US">'
    '<Value number="1">42752</Value></DicomAttribute></Item></DicomAttribute></NativeDicomModel>'
)


class MockHandler(BaseHTTPRequestHandler):
    """Serves one study. An instance search returns only the UID, whatever is requested."""

    def do_GET(self):
        self.server.requests.append(self.path)
        if self.server.responses:
            return self.send_body(*self.server.responses.pop())
        parts = urlsplit(self.path).path.split("/")
        datasets = {path: pydicom.dcmread(path) for path in self.server.directory.glob("*.dcm")}
        for path, dataset in datasets.items():
            if dataset.SOPInstanceUID == parts[-1]:
                body = b"--b\r\nContent-Type: application/dicom\r\n\r\n" + path.read_bytes() + b"\r\n--b--"
                return self.send_body(200, {"Content-Type": "multipart/related; boundary=b"}, body)
        keywords = {
            "studies": ["StudyInstanceUID", "PatientID"],
            "series": ["StudyInstanceUID", "SeriesInstanceUID", "Modality"],
            "instances": ["SOPInstanceUID"],
        }[parts[-1]]
        matches = [
            Dataset({dataset[keyword].tag: dataset[keyword] for keyword in keywords}).to_json_dict()
            for dataset in datasets.values()
            if "series" not in parts[:-1] or dataset.SeriesInstanceUID in parts
        ]
        return self.send_body(200, {"Content-Type": "application/dicom+json"}, json.dumps(matches).encode())

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_body(*self.server.store_response)

    def send_body(self, status, headers, body):
        self.send_response(status)
        for name, value in [*headers.items(), ("Content-Length", len(body))]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(pacs_client, "RETRY_DELAYS", (0,))
    write_dicom(tmp_path / "pacs/image.dcm", StudyInstanceUID="1.2", SOPInstanceUID="1.2.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as server:
        server.directory = tmp_path / "pacs"
        server.requests = []
        server.responses = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "media_type", "body", "expected"),
    [
        (202, "application/dicom+json; charset=utf-8", FAILED_JSON, "A700: out of resources"),
        (202, "Application/DICOM+JSON", f"\ufeff[{FAILED_JSON}]", "A700: out of resources"),
        (200, None, FAILED_JSON, "A700: out of resources"),
        (409, "application/json", FAILED_JSON, "A700: out of resources"),
        (202, 'application/dicom+xml;charset="UTF-8"', FAILED_XML, "A700: out of resources"),
        (202, None, "", "does not list it as stored"),
        (200, "text/html", "<html>Log in</html>", "does not list it as stored"),
        (202, "application/dicom+json; charset=utf-8", '{"00081199": {"vr": "SQ", "Value": [{}]}}', None),
    ],
)
def test_store_failure_is_reported_in_any_media_type(status, media_type, body, expected, server, tmp_path):
    write_dicom(tmp_path / "results/overlay.dcm", StudyInstanceUID="1.2", Manufacturer="hilum")
    server.store_response = status, {"Content-Type": media_type} if media_type else {}, body.encode()
    result = push(server.url, tmp_path / "results")
    assert result.stored == (0 if expected else 1)
    assert [expected in reason for _, reason in result.failures] == ([True] if expected else [])


def test_fetched_object_is_checked_when_the_search_omits_its_class(server, tmp_path):
    documents = {
        "1.2.2": {"Modality": "SR", "SOPClassUID": uid.BasicTextSRStorage},
        "1.2.3": {"Modality": "DOC", "SOPClassUID": uid.EncapsulatedPDFStorage},
        "1.2.4": {"Modality": "SR", "SOPClassUID": uid.XRayRadiationDoseSRStorage},
        "1.2.5": {"Modality": "SR", "SOPClassUID": uid.EnhancedSRStorage, "SeriesDescription": "Dose Report"},
    }
    for instance, attributes in documents.items():
        write_dicom(server.directory / f"{instance}.dcm", StudyInstanceUID="1.2", SOPInstanceUID=instance, **attributes)
    result = pull(server.url, tmp_path / "out")
    assert result.images == 1
    assert result.reports == 2
    assert result.failures == []
    assert sorted(path.stem for path in tmp_path.glob("out/reports/*/*")) == ["1.2.2", "1.2.3"]
    assert all("SOPClassUID" in path for path in server.requests if "/instances?" in path)


def test_pull_keeps_the_files_of_the_user(server, tmp_path):
    output_directory = tmp_path / "out"
    pull(server.url, output_directory)
    user_files = [output_directory / name for name in ("images/1.2/notes.txt", "reports/mine.txt")]
    for path in user_files:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert pull(server.url, output_directory, overwrite=True).fetched == 1
    assert [path.read_text() for path in user_files] == ["mine", "mine"]

    (tmp_path / "failures.csv").write_text("mine")
    with pytest.raises(Refusal, match="did not write"):
        pull(server.url, tmp_path, overwrite=True)
    assert (tmp_path / "failures.csv").read_text() == "mine"


def test_retry_waits_until_the_requested_date(server, monkeypatch):
    delays = []
    monkeypatch.setattr(pacs_client, "time", SimpleNamespace(sleep=delays.append))
    server.responses.append((503, {"Retry-After": formatdate(time.time() + 30, usegmt=True)}, b""))
    pacs_client.PacsClient(server.url).check_connection()
    assert delays == [pytest.approx(30, abs=5)]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("7", 7),
        ("Sun, 06 Nov 1994 08:49:37 GMT", 37),
        ("Sunday, 06-Nov-94 08:49:37 GMT", 37),
        ("Sun Nov  6 08:49:37 1994", 37),
        ("Sun, 06 Nov 1994 08:00:00 GMT", 0),
        ("soon", 0),
    ],
)
def test_retry_after_is_relative_to_the_server_clock(value, expected):
    assert parse_retry_after({"Retry-After": value, "Date": "Sun, 06 Nov 1994 08:49:00 GMT"}) == expected
