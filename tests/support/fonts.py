"""Writes a TrueType font, so that tests do not depend on the fonts of the machine."""

import struct

FAMILY = "Wedges"


def wedge(index):
    """A triangle whose tip tells the glyphs apart. Its points are steps from the one before."""
    tip = 100 + 250 * (index % 4)
    outline = struct.pack(">5hHH3B6h", 1, 50, 0, 950, 800, 2, 0, 1, 1, 1, 50, tip - 50, 950 - tip, 0, 800, -800)
    return outline + bytes(-len(outline) % 4)


def wedges(characters):
    """Glyph 0 is empty, and glyph n is the n-th of the characters, which are in rising order."""
    count = len(characters) + 1
    outlines = [b"", *map(wedge, range(1, count))]
    offsets = [sum(map(len, outlines[:index])) for index in range(count + 1)]
    groups = b"".join(struct.pack(">3I", ord(letter), ord(letter), glyph) for glyph, letter in enumerate(characters, 1))
    name = FAMILY.encode("utf-16-be")
    names = b"".join(struct.pack(">6H", 3, 1, 0x409, kind, len(name), 0) for kind in [1, 6])
    tables = {
        b"cmap": struct.pack(">4HI2H3I", 0, 1, 3, 10, 12, 12, 0, 16 + len(groups), 0, len(characters)) + groups,
        b"glyf": b"".join(outlines),
        b"head": struct.pack(">4I2H16x4h2H3h", 1 << 16, 0, 0, 0x5F0F3CF5, 0, 1000, 0, 0, 1000, 800, 0, 8, 2, 1, 0),
        b"hhea": struct.pack(">I3hH22xH", 1 << 16, 800, -200, 0, 1000, count),
        b"hmtx": struct.pack(">Hh", 1000, 50) * count,
        b"loca": struct.pack(f">{count + 1}I", *offsets),
        b"maxp": struct.pack(">I3H22x", 1 << 16, count, 3, 1),
        b"name": struct.pack(">3H", 0, 2, 6 + len(names)) + names + name,
        b"post": struct.pack(">I28x", 3 << 16),
    }
    directory = struct.pack(">IH6x", 1 << 16, len(tables))
    body = b""
    for tag, table in tables.items():
        directory += struct.pack(">4s3I", tag, 0, 12 + 16 * len(tables) + len(body), len(table))
        body += table + bytes(-len(table) % 4)
    return directory + body
