"""`surefoot.torch.knn` and its graphs: values, gradients, tracing and bad input."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.answers import all_distances, nearest

import surefoot as sf

torch = pytest.importorskip("torch")
from surefoot.torch import knn, knn_graph, radius_graph  # noqa: E402

METRICS = ["euclidean", "sqeuclidean", "cosine", "inner_product", "manhattan", "chebyshev"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param


def points(*shape, place="cpu", dtype=torch.float64):
    return torch.rand(shape, generator=torch.Generator().manual_seed(shape[-2]), dtype=dtype).to(
        place
    )


def model_edges(x, batch, k, r, loop, metric="euclidean"):
    edges = []
    for point, (keys, distances) in enumerate(all_distances(x, x, metric)):
        order = np.argsort(keys, kind="stable")
        near = [i for i in order if batch[i] == batch[point] and (loop or i != point)]
        edges += [[i, point] for i in near[:k] if r is None or distances[i] < r]
    return np.array(edges, np.int64).reshape(-1, 2).T.tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_tensors_in_and_out(place, dtype):
    data = (points(2, 3, 9, 3, place=place) * 4).to(dtype)
    distances, ids = knn(data, None, 4)
    assert (distances.device, ids.device, ids.shape) == (data.device, data.device, (2, 3, 9, 4))
    assert distances.dtype == (dtype if dtype.is_floating_point else torch.float32)
    expected = nearest(data[1, 2].double().cpu().numpy(), None, 4)
    assert ids[1, 2].tolist() == expected[1].tolist()
    assert torch.equal(distances[1, 2].cpu(), torch.from_numpy(expected[0]).to(distances.dtype))


def test_ragged_problems_are_padded_and_have_gradients(place):
    data = torch.tensor([[0.0], [3.0], [4.0], [9.0]], device=place, requires_grad=True)
    queries = torch.tensor([[1.0], [1.0], [8.0]], device=place, requires_grad=True)
    numbers = {"batch": torch.tensor([0, 7, 7, 7]), "query_batch": torch.tensor([0, 2, 7])}
    distances, ids = knn(data, queries, 2, **numbers)
    assert ids.tolist() == [[0, -1], [-1, -1], [3, 2]]
    assert distances.tolist() == [[1, np.inf], [np.inf, np.inf], [1, 4]]
    distances.sum().backward()
    assert data.grad.ravel().tolist() == [-1, 0, -1, 1]
    assert queries.grad.ravel().tolist() == [1, 0, 0]


@pytest.mark.parametrize("metric", [*METRICS, "haversine"])
def test_gradients_match_differences_and_are_finite_at_zero(metric):
    data, queries = (points(2, count, 2).requires_grad_() for count in (4, 2))

    def distances(data, queries=None):
        return knn(data, queries, 2, metric).distances

    assert torch.autograd.gradcheck(distances, (data, queries), fast_mode=True)
    assert torch.autograd.gradgradcheck(distances, (data,), fast_mode=True)
    copies = torch.tensor([[0, 0], [0, 0], [1, 0.5], [1, 0.5], [1e-30, 0]], requires_grad=True)
    (grad,) = torch.autograd.grad(distances(copies, copies).sum(), copies)
    assert grad.isfinite().all()


@pytest.mark.parametrize("axes", [(0, 0), (None, 1), (1, None)])
def test_vmap_and_gradients_for_each_sample(axes):
    data, queries = points(3, 6, 2), points(3, 4, 2)
    pairs = list(zip((data, queries), axes, strict=True))
    mapped = [each[0] if axis is None else each.movedim(0, axis) for each, axis in pairs]
    whole = [each[[0] * 3] if axis is None else each for each, axis in pairs]
    expected = knn(whole[0].requires_grad_(), whole[1], 2)
    found = torch.vmap(lambda x, q: knn(x, q, 2), axes)(*mapped)
    assert all(map(torch.equal, found, expected))
    expected.distances.sum().backward()
    grads = torch.vmap(torch.func.grad(lambda x, q: knn(x, q, 2).distances.sum()), axes)(*mapped)
    torch.testing.assert_close(grads, whole[0].grad)


def test_vmap_of_ragged_problems_and_graphs():
    clouds, batch = points(2, 6, 2), torch.tensor([0, 0, 1, 1, 1, 1])
    for function in (lambda x: knn(x, None, 2, batch=batch).ids, lambda x: knn_graph(x, 2, batch)):
        assert torch.equal(torch.vmap(function)(clouds), torch.stack([*map(function, clouds)]))
    with pytest.raises(ValueError, match="as many edges"):
        torch.vmap(lambda x: radius_graph(x, 0.5))(clouds)


def test_compiles_as_one_graph(place):
    def layer(x, batch):
        source, target = torch.cat([knn_graph(x, 2), radius_graph(x, 0.5, batch)], 1)
        return knn(x[None], None, 3).distances.sum() + (x[source] * x[target]).sum()

    backend = "aot_eager" if place == "cpu" else "inductor"
    compiled = torch.compile(layer, fullgraph=True, backend=backend, dynamic=True)
    for count in (7, 10):
        x, batch = points(count, 3, place=place).requires_grad_(), torch.arange(count) // 4
        values = [function(x, batch) for function in (layer, compiled)]
        torch.testing.assert_close(*values)
        torch.testing.assert_close(*(torch.autograd.grad(value, x) for value in values))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    cloud=st.lists(st.tuples(*[st.integers(0, 3)] * 3), max_size=14),
    k=st.integers(1, 6),
    r=st.sampled_from([0, 1, 1.5, 2.0]),
    loop=st.booleans(),
    cosine=st.booleans(),
)
def test_graphs_equal_the_model(cloud, k, r, loop, cosine):
    table = torch.tensor(sorted(cloud, key=lambda row: row[0]), dtype=torch.int64).reshape(-1, 3)
    batch, x = 2 * table[:, 0], table[:, 1:].float()
    expected = model_edges(x.numpy(), batch, k, None, loop, "cosine" if cosine else "euclidean")
    assert knn_graph(x, k, batch, loop, cosine=cosine).tolist() == expected
    assert knn_graph(x, k, batch, loop, "target_to_source", cosine).tolist() == expected[::-1]
    assert radius_graph(x, r, batch, loop, k).tolist() == model_edges(x.numpy(), batch, k, r, loop)


@pytest.mark.parametrize(("most", "loop"), [(None, False), (130, True), (32, False)])
def test_a_radius_graph_with_many_neighbours(place, most, loop):
    x, batch = (points(200, 2, place=place) * 5).round().float(), np.arange(200) // 170
    edges = radius_graph(x, torch.tensor(4), torch.from_numpy(batch).to(place), loop, most)
    assert edges.device == x.device
    assert edges.tolist() == model_edges(x.cpu().numpy(), batch, most, 4, loop)


X, BATCH = points(4, 2), torch.tensor([0, 0, 1, 1])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: knn(X.numpy(), None, 1), "data must be a tensor, not ndarray"),
        (lambda: knn(X.to_sparse(), None, 1), "dense"),
        (lambda: knn(X[0], None, 1), r"shape \(\.\.\., rows, dimensions\)"),
        (lambda: knn(X, X[None], 1), "differ only in their number of rows"),
        (lambda: knn(X, X.to("meta"), 1), "queries are on meta"),
        (lambda: knn(X, None, 4), "data has only 4 rows, and a row is not its own"),
        (lambda: knn(X, X, 1.5), "k must be an integer"),
        (lambda: knn(X, X, 1, "l3"), "unknown metric"),
        (lambda: knn(X, X, 1, batch=BATCH), "query_batch must be given"),
        (lambda: knn(X[None] / 0, None, 1), r"row 0 of data\[0\] holds infinity"),
        (lambda: knn(X, None, 1, device=["cpu", "cpu"]), "twice"),
        (lambda: knn(X, X, 1, BATCH, BATCH), "as batch= and query_batch="),
        (lambda: sf.knn(torch.nested.nested_tensor([X], layout=torch.jagged), None, 1), "nested"),
        (lambda: torch.vmap(lambda x: sf.knn(x, x, 1))(X[None]), "surefoot.torch.knn"),
        (lambda: knn_graph(X, 0), "k must be at least 1"),
        (lambda: knn_graph(X[None], 1), r"shape \(points, dimensions\)"),
        (lambda: knn_graph(X, 1, BATCH[1:]), "one number for each row"),
        (lambda: knn_graph(X, 1, BATCH.float()), "must hold integers"),
        (lambda: knn_graph(X, 1, BATCH.flip(0)), r"sorted and not negative, but batch\[2\] is 0"),
        (lambda: knn_graph(X, 1, flow="up"), "flow must be"),
        (lambda: radius_graph(X, -1), "r must be a distance"),
        (lambda: radius_graph(X, 1, max_num_neighbors=0), "max_num_neighbors must be at least 1"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(sf.SurefootError, match=words):
        call()
