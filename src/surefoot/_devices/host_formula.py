"""The exact formula on the host, for callers that have no index and so open no device."""

from surefoot._backends.cpu.pairs import pair_keys

__all__ = ["pair_keys"]
