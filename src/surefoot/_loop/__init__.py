"""Loops of small steps, on one device or several."""
