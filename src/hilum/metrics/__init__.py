"""Metrics, calibration and patient-level confidence intervals."""
