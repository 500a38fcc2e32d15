"""Results as pictures, HTML pages and DICOM objects."""
