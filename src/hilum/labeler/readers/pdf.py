"""The text layer of a PDF document."""

import logging
from io import BytesIO

from pypdf import PdfReader

from hilum.utils.errors import Unreadable
from hilum.utils.read_errors import convert_read_errors

_MAX_PAGE_COUNT = 50

logging.getLogger("pypdf").addHandler(logging.NullHandler())  # it warns about every defect that it repairs


def extract_pdf_text(content: bytes) -> str:
    """Return the text of all pages.

    Raises:
        Unreadable: If the document is damaged, has a scanned page, or has too many pages for a report.
    """
    with convert_read_errors("the PDF is damaged or needs a password"):
        pages = PdfReader(BytesIO(content)).pages
        if len(pages) > _MAX_PAGE_COUNT:
            raise Unreadable(f"the PDF has {len(pages):,} pages, and a report has at most {_MAX_PAGE_COUNT}")
        texts = [page.extract_text().strip() for page in pages]
        textless_pages = [page for page, text in zip(pages, texts, strict=True) if not text]
        if not any(texts) or any(len(page.images) for page in textless_pages):
            raise Unreadable("the PDF has a page without text, and hilum does not read scans: run OCR on it first")
    return "\n".join(filter(None, texts))
