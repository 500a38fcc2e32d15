"""The settings that recipes share. A field's name is its key in `--set` and in model.json."""

from pydantic import Field

from hilum.io.intensity import DEFAULT_PERCENTILE
from hilum.utils.settings import Settings


class RecipeSettings(Settings):
    """The base of every recipe's settings. Each field's description goes into the manual."""

    architecture: str | None = Field(None, description="The network in a weights file whose name does not state it.")


class ImageSettings(RecipeSettings):
    """The settings of every recipe that reads whole images.

    A subclass that changes a field's default inherits its description.
    """

    size: int = Field(224, ge=32, le=2048, description="The side of the network's square input, in pixels.")
    stretch: bool = Field(
        True, description="Scale each image to its own intensity range. If false, all share the cohort's range."
    )
    percentile: float = Field(
        DEFAULT_PERCENTILE, ge=0, le=10, description="The percentage of pixels at each end that `stretch` may clip."
    )
    crop_borders: bool = Field(True, description="Remove uniform borders, such as padding bars and collimation.")
    crop: bool = Field(True, description="Crop to the table's rectangle, where a row has one.")
    margin: float = Field(
        0, ge=0, le=10, description="The context kept on each side of that rectangle, as a fraction of its size."
    )
