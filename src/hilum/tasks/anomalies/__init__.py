"""Anomaly detection: trained on healthy images, a model gives each new image a score and a heat map."""
