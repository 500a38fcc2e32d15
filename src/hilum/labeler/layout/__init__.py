"""The layout of a report: markup, line wrapping, checkboxes, sentences and sections."""
