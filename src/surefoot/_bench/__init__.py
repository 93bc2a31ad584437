"""Benchmarks: surefoot beside its peers, in one run, with the answers checked."""
