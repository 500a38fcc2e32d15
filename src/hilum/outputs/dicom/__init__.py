"""Results as DICOM objects. They are written strictly, from sources that are read with tolerance."""
