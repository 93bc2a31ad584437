"""Exact bounds that let a scan skip rows, and the choice of them from a sample."""
