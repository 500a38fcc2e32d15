"""An XML parser with a depth limit. Python's recursion limit already bounds JSON, TOML and DICOM."""

from xml.etree import ElementTree

from hilum.utils.errors import Unreadable

MAX_XML_DEPTH = 100


def parse_xml(content: bytes) -> ElementTree.Element:
    """Parse a document and return its root element.

    Raises:
        Unreadable: The depth exceeds `MAX_XML_DEPTH`. Searching below each nested element takes quadratic time.
    """
    root = ElementTree.fromstring(content)
    parents = [root]
    for _ in range(MAX_XML_DEPTH):
        parents = [child for parent in parents for child in parent if len(child)]
        if not parents:
            return root
    raise Unreadable(f"its elements are nested over the limit of {MAX_XML_DEPTH} deep")
