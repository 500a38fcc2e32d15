"""Generating Heidelberg .e2e files."""

import struct

import numpy as np


def write_e2e(path, series_numbers, declared_frame_count=3, eyes="", patient_id=b"p7"):
    """Write a minimal E2E file with 3 frames per series. Frame k of series n is black, except at row n and column k.

    `eyes` has R or L for each of the first series.
    """
    # Each item has a type, its study, series and slice ids, and its content.
    items = [(9, (-1, -1, -1), bytes(101) + b"F" + patient_id.ljust(25, b"\0") + bytes(4))]
    for series_number, eye in zip(series_numbers, eyes, strict=False):
        items.append((11, (1, series_number, -1), bytes(14) + eye.encode() + bytes(12)))
    for series_number in series_numbers:
        for frame_index in (2, 0, 1):
            pixels = np.zeros((4, 6), "<u2")
            pixels[series_number, frame_index] = 63 << 10
            metadata = struct.pack("<3I52x2I", 0, 4, 6, declared_frame_count, frame_index).ljust(428, b"\0")
            image = struct.pack("<5I", 48, 35652097, 24, 4, 6) + pixels.tobytes()
            ids = 1, series_number, 2 * frame_index
            items += [(10004, ids, metadata), (2**30, ids, image)]
    directory_entries = containers = b""
    data_offset = 36 + 2 * 52 + 44 * len(items)
    for item_type, ids, content in items:
        identifier = struct.pack("<4i2H2I", 1, *ids, 1, 0, item_type, 0)
        directory_entries += struct.pack("<4I", 0, data_offset + len(containers), len(content), 0) + identifier
        containers += struct.pack("<12s5I", b"MDbData", 0, 0, 0, len(content), 0) + identifier + content
    headers = b"".join(struct.pack("<12s24x4I", name, len(items), 0, 0, 0) for name in (b"MDbMDir", b"MDbDir"))
    path.write_bytes(b"CMDb".ljust(36, b"\0") + headers + directory_entries + containers)
    return path
