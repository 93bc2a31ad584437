"""Finds, chooses and opens devices. The only package that imports backends."""
