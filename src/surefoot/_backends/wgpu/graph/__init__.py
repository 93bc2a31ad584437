"""Compiles the plan of a step to WGSL, and runs many steps in each submission."""
