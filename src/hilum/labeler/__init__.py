"""Rule-based labeling of radiology reports: each finding is present, negated or uncertain."""
