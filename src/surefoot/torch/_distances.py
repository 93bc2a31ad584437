"""The distances to chosen neighbours in plain torch operations, which give their derivatives."""

import torch
from torch import Tensor


def differentiable(data: Tensor, queries: Tensor, ids: Tensor, metric: str) -> Tensor:
    """In the shape of `ids`, and 0 where they are padding. Every derivative is finite."""
    dtype = torch.promote_types(torch.result_type(data, queries), torch.float32)
    data, queries = data.to(dtype), queries.to(dtype)
    if metric == "haversine":
        data, queries = _on_sphere(data), _on_sphere(queries)
    elif metric == "cosine":
        data, queries = _unit(data), _unit(queries)
    if not data.shape[-2]:  # all is padding, and there is no row to gather
        data = torch.nn.functional.pad(data, (0, 0, 0, 1))
    listed = ids.clamp(min=0).flatten(-2)[..., None]
    rows = data.gather(-2, listed.expand(*listed.shape[:-1], data.shape[-1]))
    rows, queries = rows.unflatten(-2, ids.shape[-2:]), queries[..., None, :]
    return torch.where(ids >= 0, _between(queries, rows, metric), 0)


def _between(queries: Tensor, rows: Tensor, metric: str) -> Tensor:
    if metric == "inner_product":
        return (queries * rows).sum(-1)
    gaps = queries - rows
    if metric == "manhattan":
        return gaps.abs().sum(-1)
    if metric == "chebyshev":
        return gaps.abs().amax(-1)
    if metric == "sqeuclidean":
        return gaps.square().sum(-1)
    if metric == "cosine":  # the distance to a zero vector is a constant
        directed = (queries != 0).any(-1) & (rows != 0).any(-1)
        return torch.where(directed, gaps.square().sum(-1) / 2, 1)
    if metric == "haversine":  # unlike an arcsine, this has a derivative between antipodes
        return 2 * torch.atan2(_length(gaps), _length(queries + rows))
    return _length(gaps)


def _length(vectors: Tensor) -> Tensor:
    """Scaled, so that no square overflows or vanishes. Its derivatives are 0 at a zero vector."""
    peak = vectors.detach().abs().amax(-1)
    scaled = vectors / torch.where(peak > 0, peak, 1)[..., None]
    return peak * torch.where(peak > 0, scaled.square().sum(-1), 1).sqrt()


def _unit(vectors: Tensor) -> Tensor:
    length = _length(vectors)[..., None]
    return vectors / torch.where(length > 0, length, 1)


def _on_sphere(angles: Tensor) -> Tensor:
    latitude, longitude = angles.unbind(-1)
    ring = latitude.cos()
    return torch.stack([ring * longitude.cos(), ring * longitude.sin(), latitude.sin()], -1)
