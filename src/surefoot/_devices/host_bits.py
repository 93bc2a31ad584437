"""Binary rows on the host, for searches whose device reads them unpacked."""

from surefoot._backends.cpu.bits import HostBitStore, count_bits, least_scores, unpack
from surefoot._backends.host import padded_to

__all__ = ["HostBitStore", "count_bits", "least_scores", "padded_to", "unpack"]
