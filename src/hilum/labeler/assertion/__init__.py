"""Assertion detection: the rules that assign each finding of a sentence the cue that decides its status."""
