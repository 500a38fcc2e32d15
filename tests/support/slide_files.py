"""Builders of small synthetic slide files."""

import tifffile


def write_leica_slide(path, pixels, left, top):
    """Write a Leica SCN file at 1 micron per pixel, whose scan starts at (left, top) of a larger, empty slide."""
    height, width = pixels.shape[:2]
    description = f"""<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
    <collection sizeX="{(width + 2 * left) * 1000}" sizeY="{(height + 2 * top) * 1000}"><image>
    <pixels><dimension sizeX="{width}" sizeY="{height}" r="0" ifd="0"/></pixels>
    <view sizeX="{width * 1000}" sizeY="{height * 1000}" offsetX="{left * 1000}" offsetY="{top * 1000}"/>
    <creationDate>2020-01-01T00:00:00Z</creationDate><device model="synthetic" version="1"/>
    <scanSettings><objectiveSettings><objective>10</objective></objectiveSettings>
    <illuminationSettings><numericalAperture>0.4</numericalAperture>
    <illuminationSource>brightfield</illuminationSource>
    </illuminationSettings></scanSettings></image></collection></scn>"""
    resolution = {"resolution": (1e4, 1e4), "resolutionunit": "centimeter"}
    tifffile.imwrite(
        path, pixels, tile=(256, 256), compression="jpeg", description=description, metadata=None, **resolution
    )
    return path


def corrupt_tile(path, tile_index):
    """Overwrite the middle of one tile's data with zeros, and keep its first and last bytes."""
    with tifffile.TiffFile(path) as tiff:
        offset = tiff.pages.first.dataoffsets[tile_index]
        byte_count = tiff.pages.first.databytecounts[tile_index]
    with path.open("r+b") as file:
        file.seek(offset + byte_count // 2)
        file.write(bytes(byte_count // 4))
