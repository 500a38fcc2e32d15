"""A minimal SVG writer.

Matplotlib needs tens of milliseconds for each panel, and the figures of 14 findings have 70 panels.
"""

import re
import unicodedata
from xml.etree import ElementTree

import numpy as np

FONT_SIZE = 12
LINE_HEIGHT = 16
TEXT_COLOR = "#1c2530"
GUIDE_COLOR = "#8a949f"
_CHARACTER_WIDTH = 0.56 * FONT_SIZE  # a little above the mean of Arial
_INVALID_XML_CHARACTER = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def estimate_text_width(text: str) -> float:
    """Estimate the width of `text` at FONT_SIZE, in pixels."""
    return _CHARACTER_WIDTH * sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


class SvgDocument:
    """A drawing in pixel coordinates, with y pointing down. A keyword's underscores become hyphens in SVG.

    Args:
        title: The accessible name of the drawing.
        width: In pixels.
        height: In pixels.
    """

    def __init__(self, title: str, width: float, height: float) -> None:
        self._root = ElementTree.Element(
            "svg",
            {
                "xmlns": "http://www.w3.org/2000/svg",
                "width": f"{width:.0f}",
                "height": f"{height:.0f}",
                "viewBox": f"0 0 {width:.0f} {height:.0f}",
                "font-family": "Arial, Helvetica, sans-serif",
                "font-size": str(FONT_SIZE),
                "fill": TEXT_COLOR,
            },
        )
        self.add_element("title").text = title
        self.add_element("rect", width=width, height=height, fill="white")

    def add_element(self, tag: str, **attributes: str | float) -> ElementTree.Element:
        """Append an element, and return it."""
        formatted = {
            name.replace("_", "-"): value if isinstance(value, str) else f"{value:.1f}"
            for name, value in attributes.items()
        }
        return ElementTree.SubElement(self._root, tag, formatted)

    def add_text(
        self, text: str, x: float, y: float, anchor: str = "middle", angle: float = 0, **attributes: str | float
    ) -> None:
        """Append one line of text whose baseline is at `y`, rotated clockwise by `angle` degrees."""
        if angle:
            attributes["transform"] = f"rotate({angle:g} {x:.1f} {y:.1f})"
        element = self.add_element("text", x=x, y=y, text_anchor=anchor, **attributes)
        element.text = _INVALID_XML_CHARACTER.sub(" ", text)

    def add_polyline(self, x: object, y: object, color: str, **attributes: str | float) -> None:
        """Append a line through the points of two equally long sequences. Repeated points are dropped."""
        points = np.column_stack([np.asarray(x), np.asarray(y)]).round(1)
        points = points[np.r_[True, np.diff(points, axis=0).any(axis=1)]]
        coordinates = " ".join(f"{point_x:g},{point_y:g}" for point_x, point_y in points.tolist())
        self.add_element("polyline", points=coordinates, fill="none", stroke=color, **attributes)

    def to_bytes(self) -> bytes:
        """Serialize the drawing as UTF-8."""
        ElementTree.indent(self._root)
        return ElementTree.tostring(self._root, encoding="utf-8", xml_declaration=True)
