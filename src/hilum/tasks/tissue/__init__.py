"""Whole-slide semantic segmentation: trains on partial annotations, and predicts masks, outlines and class areas."""
