"""Whole jobs on top of the search: duplicates and k-means."""
