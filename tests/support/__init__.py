"""Helpers and fixtures that several test directories use."""
