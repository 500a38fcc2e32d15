"""The DICOMweb client: URL validation, authentication, retries and pagination.

No error message quotes the server or the HTTP library, since either may echo a credential.
"""

import logging
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from http.client import responses as status_phrases
from typing import Any, Literal, NamedTuple, TypeVar
from urllib.parse import urlsplit

import requests
from dicomweb_client import DICOMwebClient
from pydicom.datadict import tag_for_keyword

from hilum.pacs.responses import parse_retry_after
from hilum.utils.errors import Refusal, Unreadable
from hilum.utils.worker_pool import iterate_in_order

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")
QueryLevel = Literal["studies", "series", "instances"]
Authenticator = Callable[[requests.PreparedRequest], requests.PreparedRequest]

USER_VARIABLE = "HILUM_PACS_USER"
PASSWORD_VARIABLE = "HILUM_PACS_PASSWORD"
TOKEN_VARIABLE = "HILUM_PACS_TOKEN"
PAGE_SIZE = 200
RETRY_DELAYS = (0.5, 2.0, 6.0, 15.0)  # seconds before each retry

_MAX_RETRY_DELAY = 120  # seconds
_TIMEOUTS = (15, 180)  # seconds to connect, and to read
_CONNECTION_COUNT = 4
_PREFETCH_COUNT = 8 * _CONNECTION_COUNT
_TRANSIENT_STATUS_CODES = {408, 429, 500, 502, 503, 504}
_CREDENTIALS_HINT = f"Set {USER_VARIABLE} and {PASSWORD_VARIABLE}, or {TOKEN_VARIABLE}"
_MATCH_KEYWORDS = {
    "study_uid": "StudyInstanceUID",
    "series_uid": "SeriesInstanceUID",
    "instance_uid": "SOPInstanceUID",
    "sop_class_uid": "SOPClassUID",
    "patient_id": "PatientID",
    "study_date": "StudyDate",
    "modality": "Modality",
    "body_part": "BodyPartExamined",
    "manufacturer": "Manufacturer",
    "instance_count": "NumberOfSeriesRelatedInstances",
}
_MATCH_TAGS = {field: f"{tag_for_keyword(keyword):08X}" for field, keyword in _MATCH_KEYWORDS.items()}
_INCLUDED_FIELDS = {  # some servers return only the UID unless more attributes are requested
    "studies": ["PatientID"],
    "series": ["StudyDate", "Modality", "BodyPartExamined", "Manufacturer", "NumberOfSeriesRelatedInstances"],
    "instances": ["SOPClassUID"],
}

logging.getLogger("dicomweb_client").addHandler(logging.NullHandler())  # it logs a warning for every partial page


class SearchMatch(NamedTuple):
    """One QIDO-RS result, as text. An attribute that the query level or the server omits is ""."""

    study_uid: str
    series_uid: str
    instance_uid: str
    sop_class_uid: str
    patient_id: str
    study_date: str
    modality: str
    body_part: str
    manufacturer: str
    instance_count: str  # of the series

    @classmethod
    def from_json(cls, dataset: dict[str, Any]) -> "SearchMatch":
        """Parse a dataset in the DICOM JSON model."""
        fields = {}
        for field, tag in _MATCH_TAGS.items():
            values = dataset.get(tag, {}).get("Value") or [""]
            fields[field] = str(values[0] or "").strip(" \0")
        return cls(**fields)


def validate_uid(uid: str) -> str:
    """Return `uid` if it is safe in a URL and as a file name, and raise `Unreadable` otherwise."""
    if not re.fullmatch(r"[0-9A-Za-z][0-9A-Za-z._-]{0,127}", uid):
        raise Unreadable(f"{uid[:80]!r} is not a UID")
    return uid


class _TransientError(Exception):
    """A failure that a retry may resolve. `retry_after` is the delay in seconds that the server requested."""

    def __init__(self, reason: str, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class PacsClient:
    """A thread-safe DICOMweb client, with credentials from the environment.

    Its methods raise `Unreadable` if one request fails, and `Refusal` if the PACS is unusable, which ends the job.
    """

    def __init__(self, url: str) -> None:
        self.url = _validate_url(url)
        self._authenticator = _create_authenticator()
        self._thread_state = threading.local()

    def check_connection(self) -> None:
        """Raise `Refusal` unless the PACS responds to a search."""
        try:
            self._send_with_retries(lambda client: _parse_matches(client.search_for_studies(limit=1)))
        except Unreadable as error:
            raise Refusal(
                f"{self.url}: {error}. Check that the PACS is up, and that this is its DICOMweb address "
                "(Orthanc's ends in /dicom-web). Then run the command again: it resumes."
            ) from None

    def send_request(self, request: Callable[[DICOMwebClient], ResultT]) -> ResultT:
        """Call `request` with retries. If it fails, check whether the PACS is still reachable."""
        try:
            return self._send_with_retries(request)
        except Unreadable:
            self.check_connection()
            raise

    def search_all(self, level: QueryLevel, *parent_uids: str, **filters: str) -> list[SearchMatch]:
        """Return the matches of all pages. Only an empty page marks the end, not a short one (PS3.18 8.3.4.4).

        Args:
            level: What to search for.
            *parent_uids: The study, and then the series, to search in.
            **filters: Matching keys, by keyword.
        """
        parent_uids = tuple(map(validate_uid, parent_uids))
        matches: dict[SearchMatch, None] = {}  # an ordered set
        offset = 0
        while True:
            page = self._search_page(level, parent_uids, filters, offset)
            if all(match in matches for match in page):  # the page is empty, or the server ignores the offset
                if len(page) == PAGE_SIZE:
                    raise Unreadable(f"the PACS lists only the first {PAGE_SIZE} {level}, and ignores the page offset")
                return list(matches)
            matches |= dict.fromkeys(page)
            offset += len(page)

    def store_instance(self, content: bytes) -> requests.Response:
        """Send the content of one DICOM file by STOW-RS, and return the response, which may list a failure.

        `DICOMwebClient.store_instances` discards the body of a 409 response, and of any whose media type has a
        parameter.
        """
        boundary = uuid.uuid4().hex
        headers = {"Content-Type": f'multipart/related; type="application/dicom"; boundary={boundary}'}
        part_header = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n"
        body = b"".join([part_header.encode(), content, f"\r\n--{boundary}--\r\n".encode()])

        def post_instance(_: DICOMwebClient) -> requests.Response:
            session: requests.Session = self._thread_state.session
            response = session.post(f"{self.url}/studies", body, headers=headers, timeout=_TIMEOUTS)
            if response.status_code != HTTPStatus.CONFLICT:
                response.raise_for_status()
            return response

        return self.send_request(post_instance)

    def _search_page(
        self, level: QueryLevel, parent_uids: tuple[str, ...], filters: dict[str, str], offset: int
    ) -> list[SearchMatch]:
        def request_page(client: DICOMwebClient) -> list[SearchMatch]:
            searches: dict[QueryLevel, Callable[..., list[dict[str, Any]]]] = {
                "studies": client.search_for_studies,
                "series": client.search_for_series,
                "instances": client.search_for_instances,
            }
            datasets = searches[level](
                *parent_uids, offset=offset, limit=PAGE_SIZE, search_filters=filters, fields=_INCLUDED_FIELDS[level]
            )
            return _parse_matches(datasets)

        return self.send_request(request_page)

    def _send_with_retries(self, request: Callable[[DICOMwebClient], ResultT]) -> ResultT:
        for delay in RETRY_DELAYS:
            try:
                return self._send_once(request)
            except _TransientError as error:
                time.sleep(max(delay, min(error.retry_after, _MAX_RETRY_DELAY)))
        try:
            return self._send_once(request)
        except _TransientError as error:
            raise Unreadable(f"{error}, in each of {len(RETRY_DELAYS) + 1} attempts") from None

    def _send_once(self, request: Callable[[DICOMwebClient], ResultT]) -> ResultT:
        try:
            return request(self._get_thread_client())
        except requests.HTTPError as error:
            assert error.response is not None
            raise self._convert_error_response(error.response) from None
        except requests.exceptions.SSLError:
            raise Refusal(
                f"{self.url}: no trusted TLS connection could be made. Check that it serves https, and set "
                "REQUESTS_CA_BUNDLE to the file of your hospital's certificate authority."
            ) from None
        except requests.TooManyRedirects:
            raise Refusal(f"{self.url}: it redirects, and hilum does not follow. Use the final address.") from None
        except (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError):
            raise _TransientError("the connection failed or was interrupted") from None
        except Exception as error:
            raise Unreadable(f"its response is not valid DICOMweb ({type(error).__name__})") from None

    def _convert_error_response(self, response: requests.Response) -> Exception:
        status_code = response.status_code
        reason = f"the PACS returned {status_code} {status_phrases.get(status_code, '')}".strip()
        if status_code == HTTPStatus.UNAUTHORIZED:
            return Refusal(f"{self.url}: {reason}. {_CREDENTIALS_HINT}, or renew them.")
        if status_code in _TRANSIENT_STATUS_CODES:
            return _TransientError(reason, parse_retry_after(response.headers))
        return Unreadable(reason)

    def _get_thread_client(self) -> DICOMwebClient:
        if not hasattr(self._thread_state, "client"):
            session = requests.Session()
            session.auth = self._authenticator
            session.max_redirects = 0
            session.trust_env = self.url.startswith("https")  # a proxy could read patient data in plain HTTP
            session.headers["Accept"] = "application/dicom+json"
            client = DICOMwebClient(self.url, session, chunk_size=2**31, permissive_uid=True, timeout=_TIMEOUTS)
            client.set_http_retry_params(retry=False)  # its retries do not cover interrupted connections
            self._thread_state.session = session
            self._thread_state.client = client
        return self._thread_state.client


def map_concurrently(function: Callable[[ItemT], ResultT], items: Iterable[ItemT]) -> Generator[ResultT]:
    """Yield `function(item)` in order, from one thread per connection. Closing the generator joins the threads."""
    with ThreadPoolExecutor(_CONNECTION_COUNT) as executor:
        try:
            futures = (executor.submit(function, item) for item in items)
            yield from iterate_in_order(futures, _PREFETCH_COUNT)
        finally:
            executor.shutdown(cancel_futures=True)


def _parse_matches(datasets: Iterable[dict[str, Any]]) -> list[SearchMatch]:
    return [SearchMatch.from_json(dataset) for dataset in datasets]


def _validate_url(url: str) -> str:
    if re.search(r"[@?#]", url):
        raise Refusal(
            f"The PACS address must not contain credentials or a query, which would be logged. {_CREDENTIALS_HINT}."
        )
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.geturl().rstrip("/")
    except ValueError:
        pass
    raise Refusal(f"{url} is not a DICOMweb address. Use one such as http://localhost:8042/dicom-web.")


def _create_authenticator() -> Authenticator:
    user = os.environ.get(USER_VARIABLE, "")
    password = os.environ.get(PASSWORD_VARIABLE, "")
    token = os.environ.get(TOKEN_VARIABLE, "")
    if (token and user) or (password and not user):
        raise Refusal(f"The PACS credentials are ambiguous. {_CREDENTIALS_HINT}, but not both.")
    if user:
        return requests.auth.HTTPBasicAuth(user.encode(), password.encode())
    token = token.strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise Refusal(f"{TOKEN_VARIABLE} contains whitespace or non-ASCII characters. Set it to the token alone.")

    def add_bearer_token(request: requests.PreparedRequest) -> requests.PreparedRequest:
        if token:
            request.headers["Authorization"] = f"Bearer {token}"
        return request

    return add_bearer_token
