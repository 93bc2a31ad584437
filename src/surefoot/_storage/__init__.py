"""Saved indexes: arrays in, arrays out. Nothing here opens a device."""

from surefoot._storage.index_file import MAGIC, SavedIndex, parse_index, read_index, write_index

__all__ = ["MAGIC", "SavedIndex", "parse_index", "read_index", "write_index"]
