"""`backbones`: list the presets."""

from hilum.networks.presets import Preset, load_presets


def backbones() -> list[Preset]:
    """Return the published medical backbones that `backbone` takes by a short name. Nothing is downloaded."""
    return list(load_presets().values())
