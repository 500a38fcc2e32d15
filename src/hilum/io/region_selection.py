"""Selection of the image region that a network receives, shared by training and prediction."""

from collections.abc import Sequence
from typing import Protocol

from hilum.io.borders import find_content_bounds, is_constant
from hilum.io.decoded_image import DecodedImage
from hilum.io.geometry import Region
from hilum.utils.errors import Unreadable


class RegionSettings(Protocol):
    """The settings that determine the region, as `Preprocessing` documents them."""

    @property
    def crop(self) -> bool: ...
    @property
    def margin(self) -> float: ...
    @property
    def crop_borders(self) -> bool: ...
    @property
    def stretch(self) -> bool: ...


def select_region(frames: Sequence[DecodedImage], rectangle: Region, settings: RegionSettings) -> Region:
    """Return the part of a file that the network receives, in the file's pixel coordinates.

    Args:
        frames: The file's frames. A border is removed only as far as all of them have it.
        rectangle: The table's rectangle, or the whole image. A smaller rectangle is never cropped further.
        settings: The model's settings.

    Raises:
        Unreadable: Every frame has a single value.
    """
    height, width = frames[0].pixels.shape[:2]
    region = rectangle.select_crop((height, width), settings.crop, settings.margin)
    is_full_image = region == Region(0, 0, width, height)
    nonblank_frames = [frame.pixels for frame in frames if not is_constant(frame.pixels[region.slices])]
    if not nonblank_frames:
        subject = "it" if is_full_image else "its rectangle"
        raise Unreadable(f"{subject} is blank: every pixel has the same value")
    if not settings.crop_borders or not is_full_image:
        return region
    # Without `stretch`, the background's brightness and extent are part of the measurement.
    bounds = [find_content_bounds(pixels, trim_background=settings.stretch) for pixels in nonblank_frames]
    tops, bottoms, lefts, rights = zip(*bounds, strict=True)
    return Region(min(lefts), min(tops), max(rights) - min(lefts), max(bottoms) - min(tops))
