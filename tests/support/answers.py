"""The promised formula, written again from its description, and bit-exact comparisons."""

import numpy as np

BINARY_METRICS = ("hamming", "jaccard", "tanimoto")


def _sum(terms):
    s = [np.zeros(terms.shape[:-1]) for _ in range(8)]
    for j in range(terms.shape[-1]):
        s[j % 8] = s[j % 8] + terms[..., j]
    return ((s[0] + s[1]) + (s[2] + s[3])) + ((s[4] + s[5]) + (s[6] + s[7]))


def _unit(vectors):
    length = np.sqrt(_sum(vectors * vectors))[..., None]
    return np.divide(vectors, length, out=np.zeros_like(vectors), where=length > 0)


def _between_bits(data, queries, metric):
    data, queries = (x if x.dtype == bool else np.unpackbits(x, 1) > 0 for x in (data, queries))
    for query in queries:
        differing = np.count_nonzero(data != query, axis=1).astype(np.float64)
        if metric != "hamming":
            differing /= np.count_nonzero(data | query, axis=1).clip(min=1)
        yield differing, differing


def rows_for(metric, rows):
    """The values as the metric takes them: their signs, if it is on bits."""
    return rows > 0 if metric in BINARY_METRICS else rows


def all_distances(data, queries, metric):
    """Yield each query's (keys, distances) to every row."""
    if metric in BINARY_METRICS:
        yield from _between_bits(data, queries, metric)
        return
    data, queries = np.asarray(data, np.float64, order="F"), np.asarray(queries, np.float64)
    if metric == "cosine":
        data, queries = _unit(data), _unit(queries)
    for query in queries:
        if metric == "inner_product":
            products = _sum(data * query)
            yield -products, products
        elif metric in ("manhattan", "chebyshev"):
            gaps = np.abs(data - query)
            yield (_sum(gaps) if metric == "manhattan" else gaps.max(axis=1),) * 2
        else:
            squares = _sum((data - query) ** 2)
            if metric == "cosine":
                squares = np.where(data.any(axis=1) & query.any(), squares / 2, 1.0)
            yield squares, np.sqrt(squares) if metric == "euclidean" else squares


def nearest(data, queries, k, metric="euclidean", ids=None):
    """With `queries` None, every row is a query and is left out of its own answer."""
    ids = np.arange(len(data)) if ids is None else np.asarray(ids)
    out = [], []
    searched = data if queries is None else queries
    for i, (keys, distances) in enumerate(all_distances(data, searched, metric)):
        order = np.lexsort((ids, keys))
        order = (order[order != i] if queries is None else order)[:k]
        out[0].append(distances[order])
        out[1].append(ids[order])
    return np.array(out[0]), np.array(out[1])


def within(data, queries, r, metric="euclidean", ids=None):
    ids = np.arange(len(data)) if ids is None else np.asarray(ids)
    offsets, out = [0], ([], [])
    searched = data if queries is None else queries
    for i, (keys, distances) in enumerate(all_distances(data, searched, metric)):
        inside = distances >= r if metric == "inner_product" else distances <= r
        if queries is None:
            inside[i] = False
        order = np.lexsort((ids, keys))
        order = order[inside[order]]
        offsets.append(offsets[-1] + len(order))
        out[0].append(distances[order])
        out[1].append(ids[order])
    return np.array(offsets), np.concatenate(out[0]), np.concatenate(out[1])


def assert_identical(got, expected):
    """The same types, shapes and bits; even 0.0 and -0.0 differ."""
    assert len(got) == len(expected)
    for mine, theirs in reversed(list(zip(got, expected, strict=True))):
        assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_array_equal(mine, theirs)
        assert mine.tobytes() == theirs.tobytes()
