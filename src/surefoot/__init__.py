"""Exact nearest-neighbour search and dependable compute on any GPU."""
