"""The cross-validation behind `compare`."""
