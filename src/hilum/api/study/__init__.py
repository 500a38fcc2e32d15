"""The tables, figures and text of a publication, which `train`, `evaluate` and `compare` share."""
