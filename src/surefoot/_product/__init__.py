"""Checked matrix products: tiling, checking, locating and repairing, on any `Multiplier`."""
