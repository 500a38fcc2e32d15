"""Cohorts: loading tables, indexing images, detecting leaks and splitting by patient."""
