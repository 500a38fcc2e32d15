"""The fitting loop, its plan and the export of its result."""
