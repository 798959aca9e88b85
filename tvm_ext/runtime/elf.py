"""The little that is read of a shared library's own structure."""

import mmap
import struct
import zlib

MAGIC = b"\x7fELF"
_LOAD = 1


def _is_64_bit(contents: mmap.mmap) -> bool:
    return contents[4] == 2


def is_whole(contents: mmap.mmap) -> bool:
    """Linkers put the section table last; mapping a file that ends before it would be a SIGBUS."""
    layout = "<40xQ10xHH" if _is_64_bit(contents) else "<32xI10xHH"
    table, entry_size, entries = struct.unpack_from(layout, contents)
    return bool(table + entry_size * entries <= len(contents))


def checksum(contents: mmap.mmap, skipped: range) -> int:
    """The CRC-32 of what a loader reads, less the bytes `skipped`. `strip` does not change it.

    That is the start of the header, the program headers, and each loaded segment beyond those.
    """
    header, segment = "<32xQ14xHH", "<I4xQ16xQ"
    if not _is_64_bit(contents):
        header, segment = "<28xI10xHH", "<II8xI"
    table, entry_size, entries = struct.unpack_from(header, contents)
    end = table + entry_size * entries
    spans = [(0, 32), (table, end)]
    for at in range(table, end, entry_size):
        kind, offset, size = struct.unpack_from(segment, contents, at)
        if kind == _LOAD:
            spans.append((max(offset, end), offset + size))
    crc = 0
    with memoryview(contents) as view:
        for start, stop in spans:
            crc = zlib.crc32(view[start : min(stop, skipped.start)], crc)
            crc = zlib.crc32(view[max(start, skipped.stop) : stop], crc)
    return crc
