"""`surefoot.knn` on tensors, as an operator with gradients."""

import math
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
from surefoot._search.batch import shifted
from surefoot._util.arrays import Array, HostArray, distinct, to_host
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
    return Neighbours(*_operator(data, queries, *others))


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


def ragged(batch: Tensor, query_batch: Tensor | None) -> Batch:
    rows = _ascending(batch, "batch")
    queries = rows if query_batch is None else _ascending(query_batch, "query_batch")
    lasts = (each[np.flatnonzero(np.diff(each, append=-1))] for each in (rows, queries))
    numbers = distinct(np.concatenate(list(lasts)))
    counts = [np.diff(each.searchsorted(numbers, "right"), prepend=0) for each in (rows, queries)]
    if len(numbers) and all((each == each[0]).all() for each in counts):
        return Batch.equal(len(numbers), int(counts[0][0]), int(counts[1][0]))
    return Batch(*counts)


def _ascending(batch: Tensor, name: str) -> HostArray:
    numbers = to_host(batch).astype(np.int64, copy=False)
    if len(falls := np.flatnonzero(np.diff(numbers, prepend=0) < 0)):
        raise BadValueError(
            f"{name} must be sorted and not negative, but {name}[{falls[0]}] is {numbers[falls[0]]}"
        )
    return numbers


def search_rows(
    data: Tensor, queries: Tensor | None, batch: Batch, k: int, metric: str, device: str
) -> tuple[Array, Array]:
    """float64 distances, and ids that count through all of `data`."""
    matrices = as_array(data, "data"), None if queries is None else as_array(queries, "queries")
    distances, ids = BatchSearch(*matrices, batch, k, metric_named(metric), index_for).run(
        device, None
    )
    if len(batch.row_counts) > 1:
        ids = shifted(ids, np.repeat(batch.row_edges[:-1], batch.query_counts))
    return distances, ids


def _search(
    data: Tensor,
    queries: Tensor | None,
    k: int,
    metric: str,
    batch: Tensor | None,
    query_batch: Tensor | None,
    device: str,
) -> tuple[Tensor, Tensor]:
    asking = data if queries is None else queries
    if data.ndim == 2:
        one = batch is None
        problems = Batch.equal(1, len(data), len(asking)) if one else ragged(batch, query_batch)
        found = search_rows(data, queries, problems, k, metric, device)
    else:
        rows = as_array(data, "data").reshape(math.prod(data.shape[:-2]), *data.shape[-2:])
        stack = None
        if queries is not None:
            stack = as_array(queries, "queries").reshape(len(rows), *queries.shape[-2:])
        found = knn_of_stack(rows, stack, k, metric_named(metric), device, None, index_for)
    distances, ids = (torch.as_tensor(each).reshape(*asking.shape[:-1], k) for each in found)
    # Rounded before it moves, as not every device has float64.
    distances = distances.to(_dtype_of(data, asking))
    return distances.to(data.device).contiguous(), ids.to(data.device).contiguous()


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
