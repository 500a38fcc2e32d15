"""Readers of radiology reports in tables, files and DICOM objects."""
