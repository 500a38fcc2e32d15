"""Errors, logging, file output, caching and worker processes. This layer imports no other."""
