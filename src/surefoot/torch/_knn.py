"""`surefoot.knn` on tensors, as an operator with gradients."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot._devices.selection import Wanted
from surefoot._errors import BadTypeError, BadValueError
from surefoot._index.batches import BatchSearch, check_k, knn_of_stack
from surefoot._index.index import index_for
from surefoot._protocols.batches import Batch
from surefoot._protocols.metrics import metric_named
from surefoot._util.arrays import Array, distinct, to_host
from surefoot._util.eager import eager
from surefoot._util.validation import as_array, as_integer
from surefoot.torch._distances import differentiable
from surefoot.torch._registration import REGISTERS, device_string, one_by_one, register


class Neighbours(NamedTuple):
    distances: Tensor
    ids: Tensor


def knn(
    data: Tensor,
    queries: Tensor | None,
    k: int,
    metric: str = "euclidean",
    device: Wanted = "auto",
    *,
    batch: Tensor | None = None,
    query_batch: Tensor | None = None,
) -> Neighbours:
    """The k nearest rows to each query, as (distances, ids) on the tensors' device.

    The neighbours are exact. The distances are rounded to the tensors' dtype, and have gradients.

    data: (..., rows, dimensions). Any leading axes count separate problems.
    queries: (..., count, dimensions). None searches for every row, each left out of its own answer.
    batch, query_batch: for problems of different sizes, in two matrices: the number of each row's
        and each query's problem, ascending. Ids then count through all of `data`, and a short
        answer is padded with id -1 and an infinite distance.
    """
    if isinstance(metric, Tensor):
        raise BadTypeError("metric is a tensor; pass batch vectors as batch= and query_batch=")
    k, metric = as_count(k, "k"), metric_named(metric).name
    _check(data, queries, k, batch, query_batch)
    others = (k, metric, batch, query_batch, device_string(device))
    asking = data if queries is None else queries
    if not REGISTERS or _is_transformed():
        # torch.func and forward mode cannot use an operator's own rule for gradients.
        distances, ids = _operator(
            data.detach(), None if queries is None else queries.detach(), *others
        )
        if data.is_floating_point() or asking.is_floating_point():
            again = differentiable(data, asking, ids, metric)
            distances = distances + (again - again.detach()).nan_to_num().to(distances.dtype)
        return Neighbours(distances, ids)
    search = _search if _is_plain(data) and _is_plain(asking) else _operator
    return Neighbours(*search(data, queries, *others))


def _is_plain(tensor: Tensor) -> bool:
    """Whether nothing records this call, whose dispatch would outlast a small search."""
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or tensor.is_meta:
        return False
    if tensor.requires_grad and torch.is_grad_enabled():
        return False
    return not (torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())


def _is_transformed() -> bool:
    functorch = torch._C._are_functorch_transforms_active()
    return functorch or torch.autograd.forward_ad._current_level >= 0


def as_count(value: Any, name: str) -> int:
    count = value if type(value) is int else as_integer(value, name)
    if count < 1:
        raise BadValueError(f"{name} must be at least 1, not {count}")
    return count


def check_tensor(value: Any, name: str) -> None:
    if not isinstance(value, Tensor):
        raise BadTypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise BadTypeError(f"{name} must be a dense tensor; for ragged problems pass batch=")


def check_batch(batch: Any, name: str, rows: Tensor) -> None:
    check_tensor(batch, name)
    if batch.is_floating_point() or batch.is_complex() or batch.dtype == torch.bool:
        raise BadTypeError(f"{name} must hold integers, not {batch.dtype}")
    if rows.ndim != 2 or batch.shape != rows.shape[:1]:
        raise BadValueError(
            f"{name} must hold one number for each row of a matrix, but it has shape "
            f"{tuple(batch.shape)} and the rows have {tuple(rows.shape)}"
        )


def _check(data: Any, queries: Any, k: int, batch: Any, query_batch: Any) -> None:
    check_tensor(data, "data")
    if data.ndim < 2 or not data.shape[-1]:
        raise BadValueError(
            f"data must have shape (..., rows, dimensions), not {tuple(data.shape)}"
        )
    if queries is not None:
        check_tensor(queries, "queries")
        alike = queries.ndim == data.ndim and queries.shape[:-2] == data.shape[:-2]
        if not alike or queries.shape[-1] != data.shape[-1]:
            raise BadValueError(
                f"queries have shape {tuple(queries.shape)} and data {tuple(data.shape)}, but they "
                "may differ only in their number of rows"
            )
        if queries.device != data.device:
            raise BadValueError(f"data is on {data.device}, but queries are on {queries.device}")
    if (query_batch is not None) != (batch is not None and queries is not None):
        raise BadValueError(
            "query_batch must be given if both batch and queries are, and only then"
        )
    if batch is None:
        check_k(k, data.shape[-2], queries is None, data.ndim > 2)
        return
    check_batch(batch, "batch", data)
    if queries is not None:
        check_batch(query_batch, "query_batch", queries)


def problems_of(
    data: Tensor, queries: Tensor | None, batch: Tensor | None, query_batch: Tensor | None
) -> Batch:
    if batch is None:
        return Batch.equal(1, len(data), len(data if queries is None else queries))
    rows = _runs(batch, "batch")
    return _ragged(rows, rows if query_batch is None else _runs(query_batch, "query_batch"))


def _runs(batch: Tensor, name: str) -> bytes:
    """Two rows of int64: the problems' numbers, and their sizes."""
    runs = to_host(torch.stack(torch.unique_consecutive(batch.long(), return_counts=True)))
    if len(falls := np.flatnonzero(runs[0] < np.append(0, runs[0, :-1]))):
        place, number = runs[1, : falls[0]].sum(), runs[0, falls[0]]
        raise BadValueError(
            f"{name} must be sorted and not negative, but {name}[{place}] is {number}"
        )
    return runs.tobytes()


@functools.lru_cache(16)
def _ragged(rows: bytes, queries: bytes) -> Batch:
    """Each layer of a model asks for the same batch, whose plan is then kept too."""
    runs = [np.frombuffer(each, np.int64).reshape(2, -1) for each in (rows, queries)]
    numbers = distinct(np.append(runs[0][0], runs[1][0]))
    counts = np.zeros((2, len(numbers)), np.int64)
    for own, (present, sizes) in zip(counts, runs, strict=True):
        own[numbers.searchsorted(present)] = sizes
    return Batch(*counts)


def search_rows(
    data: Tensor, queries: Tensor | None, problems: Batch, k: int, metric: str, device: str
) -> tuple[Tensor, Tensor]:
    """float64 distances, and ids within each problem: on the host if the device has no float64."""
    job = BatchSearch(*_arrays(data, queries), problems, k, metric_named(metric), index_for)
    distances, ids = job.run(device, None)
    return torch.as_tensor(distances), torch.as_tensor(ids)


def first_rows(batch: Tensor, query_batch: Tensor | None, ids: Tensor) -> Tensor:
    """(queries, 1), beside `ids`: where each query's problem begins."""
    numbers = batch.to(ids.device, torch.int64).contiguous()
    asked = numbers if query_batch is None else query_batch.to(numbers).contiguous()
    return torch.searchsorted(numbers, asked)[:, None]


def _arrays(data: Tensor, queries: Tensor | None) -> tuple[Array, Array | None]:
    rows = as_array(data, "data")
    return rows, rows if queries is data else None if queries is None else as_array(
        queries, "queries"
    )


@eager
def _search(
    data: Tensor,
    queries: Tensor | None,
    k: int,
    metric: str,
    batch: Tensor | None,
    query_batch: Tensor | None,
    device: str,
) -> tuple[Tensor, Tensor]:
    if data.ndim > 3:
        stacks = data.flatten(0, -3), None if queries is None else queries.flatten(0, -3)
        distances, ids = _search(*stacks, k, metric, None, None, device)
        return distances.unflatten(0, data.shape[:-2]), ids.unflatten(0, data.shape[:-2])
    if data.ndim == 3:
        rows, asking = _arrays(data, queries)
        found = knn_of_stack(rows, asking, k, metric_named(metric), device, None, index_for)
        distances, ids = map(torch.as_tensor, found)
    else:
        problems = problems_of(data, queries, batch, query_batch)
        distances, ids = search_rows(data, queries, problems, k, metric, device)
        if batch is not None:
            ids = torch.where(ids < 0, ids, ids + first_rows(batch, query_batch, ids))
    # Rounded before it moves, as not every device has float64.
    distances = distances.to(_dtype_of(data, data if queries is None else queries))
    if ids.device != data.device:
        distances, ids = distances.to(data.device), ids.to(data.device)
    return distances.contiguous(), ids.contiguous()


def _dtype_of(data: Tensor, queries: Tensor) -> torch.dtype:
    dtype = torch.promote_types(data.dtype, queries.dtype)
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def _fake(data: Tensor, queries: Tensor | None, k: int, *_: Any) -> tuple[Tensor, Tensor]:
    asking = data if queries is None else queries
    shape = (*asking.shape[:-1], k)
    distances = data.new_empty(shape, dtype=_dtype_of(data, asking))
    return distances, data.new_empty(shape, dtype=torch.int64)


def _vmap(info: Any, axes: Any, *arguments: Any) -> Any:
    data, queries, *others = arguments
    if others[2] is not None:
        answers = one_by_one(_operator, info.batch_size, axes, arguments)
        return tuple(map(torch.stack, zip(*answers, strict=True))), (0, 0)
    if axes[0] is None:  # the queries of all problems search the same rows
        queries = queries.movedim(axes[1], -3)
        found = _operator(data, queries.flatten(-3, -2), *others)
        return tuple(each.unflatten(-2, queries.shape[-3:-1]) for each in found), (
            data.ndim - 2,
        ) * 2
    if queries is not None and axes[1] is None:
        queries = queries.expand(info.batch_size, *queries.shape)
    elif queries is not None:
        queries = queries.movedim(axes[1], 0)
    return _operator(data.movedim(axes[0], 0), queries, *others), (0, 0)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.metric = inputs[3]
    ctx.save_for_backward(*inputs[:2], output[1])


def _backward(ctx: Any, grad: Tensor, _: Any) -> Any:
    data, queries, ids = ctx.saved_tensors
    wanted, recorded = ctx.needs_input_grad[:2], torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, which keep the two gradients apart when the queries are the data.
        inputs: Any = [None if each is None else each.view_as(each) for each in (data, queries)]
        again = differentiable(inputs[0], inputs[queries is not None], ids, ctx.metric)
    moved = [each for each, needed in zip(inputs, wanted, strict=True) if needed]
    grads = iter(torch.autograd.grad(again, moved, grad.to(again.dtype), create_graph=recorded))
    return *(next(grads) if needed else None for needed in wanted), *[None] * 5


_operator = register(
    "knn",
    "(Tensor data, Tensor? queries, int k, str metric, Tensor? batch, Tensor? query_batch, "
    "str device) -> (Tensor, Tensor)",
    _search,
    _fake,
    _vmap,
)
if REGISTERS:
    torch.library.register_autograd("surefoot::knn", _backward, setup_context=_save)
