"""Builds, fuses, interprets and checks the graph of a step. It is handed a backend."""
