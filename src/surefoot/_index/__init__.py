"""The public index, and its bookkeeping of rows, ids and devices."""
