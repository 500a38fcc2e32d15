"""Rectangles in pixel coordinates."""

from typing import NamedTuple

from hilum.utils.errors import Unreadable


class Region(NamedTuple):
    """An axis-aligned rectangle, in pixels from the top left corner of an image."""

    x: int
    y: int
    width: int
    height: int

    @property
    def origin(self) -> tuple[int, int]:
        """(x, y) of the top left corner."""
        return self.x, self.y

    @property
    def shape(self) -> tuple[int, int]:
        """(height, width), in NumPy's order."""
        return self.height, self.width

    @property
    def size(self) -> tuple[int, int]:
        """(width, height), in the order of OpenCV and Pillow."""
        return self.width, self.height

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row and column slices that select the rectangle in an (H, W, ...) array."""
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)

    def translate_by(self, x_offset: int, y_offset: int) -> "Region":
        """Return a rectangle of the same size, with the offsets added to its origin."""
        return Region(self.x + x_offset, self.y + y_offset, self.width, self.height)

    def select_crop(self, shape: tuple[int, ...], crop: bool, margin: float) -> "Region":
        """Return the part of an image to use, given this rectangle from the cohort table.

        Args:
            shape: The image's (H, W, ...).
            crop: If false, the rectangle is ignored and the whole image is returned.
            margin: The fraction of the rectangle's width and height to add on each side.
        """
        if not crop:
            return Region(0, 0, shape[1], shape[0])
        x_margin = round(margin * self.width)
        y_margin = round(margin * self.height)
        expanded = Region(self.x - x_margin, self.y - y_margin, self.width + 2 * x_margin, self.height + 2 * y_margin)
        return expanded.clip_to_shape(shape)

    def clip_to_shape(self, shape: tuple[int, ...]) -> "Region":
        """Return the intersection with an image of the shape (H, W, ...).

        Raises:
            Unreadable: The intersection is empty.
        """
        image_height, image_width = shape[:2]
        left, top = max(self.x, 0), max(self.y, 0)
        right, bottom = min(self.x + self.width, image_width), min(self.y + self.height, image_height)
        if right <= left or bottom <= top:
            raise Unreadable(f"its crop region lies outside its {image_width} x {image_height} pixels")
        return Region(left, top, right - left, bottom - top)
