"""Readers and writers of images, slides, annotations and tables."""
