"""Slide annotations from QuPath (GeoJSON), ASAP (XML) and ImageScope (XML)."""

from hilum.io.annotations.reader import ANNOTATION_SUFFIXES, Annotations, is_ignored_class, read_annotations
from hilum.io.annotations.shapes import Color, Shape

__all__ = ["ANNOTATION_SUFFIXES", "Annotations", "Color", "Shape", "is_ignored_class", "read_annotations"]
