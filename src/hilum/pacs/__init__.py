"""Retrieves studies from a PACS and stores results in it, over DICOMweb."""

from hilum.pacs.retrieve import Pulled, pull
from hilum.pacs.store import Pushed, push

__all__ = ["Pulled", "Pushed", "pull", "push"]
