"""Figures for publication, as SVG files whose text stays editable."""
