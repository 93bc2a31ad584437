"""Queries with canaries after them, which kernels read where they lie.

Copying them together would take a small search a tenth of its time, and one of long queries more.
"""

from typing import TypeAlias

import torch
import triton
import triton.language as tl


class Joined:
    """`tail` is contiguous, and of the type and width of `head`."""

    def __init__(self, head: torch.Tensor, tail: torch.Tensor) -> None:
        self.head, self.tail, self.dtype = head, tail, head.dtype
        count, dims = head.shape
        self.shape = count + tail.shape[0], dims

    def __len__(self) -> int:
        return self.shape[0]


Queries: TypeAlias = torch.Tensor | Joined


def parts_of(queries: Queries) -> tuple[torch.Tensor, torch.Tensor, int, int]:
    """The first arguments of `starts_of`."""
    head, tail = (queries.head, queries.tail) if isinstance(queries, Joined) else (queries, queries)
    return head, tail, head.shape[0], head.stride(0)


@triton.jit
def starts_of(
    head: tl.tensor,
    tail: tl.tensor,
    split: tl.tensor,
    stride: tl.tensor,
    dims: tl.tensor,
    at: tl.tensor,
) -> tl.tensor:
    """The addresses of the vectors at these int64 places."""
    # As integers, since AMD's compiler cannot choose between two arrays' pointers.
    size = head.dtype.element_ty.primitive_bitwidth // 8
    own, joined = (
        head.to(tl.int64) + at * stride * size,
        tail.to(tl.int64) + (at - split) * dims * size,
    )
    return tl.where(at < split, own, joined).to(head.dtype)
