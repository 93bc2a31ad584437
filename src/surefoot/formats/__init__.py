"""Reads vectors from the files that people keep them in."""

from surefoot.formats._read import read
from surefoot.formats._vectors import Vectors

__all__ = ["Vectors", "read"]
