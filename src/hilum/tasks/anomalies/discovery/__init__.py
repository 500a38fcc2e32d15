"""Marker discovery: extracting anomalous regions, clustering them, and relating the clusters to labels."""
