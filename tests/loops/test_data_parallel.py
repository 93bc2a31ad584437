import copy
import functools
import itertools
import runpy
import shutil
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.loop_devices import GPUS, loop_device, with_engine

import surefoot as sf
from surefoot._devices import registry
from surefoot._graph import replica, stages
from surefoot._graph.numpy_library import NumpyLibrary
from surefoot._loop import parallel, shared_step
from surefoot._loop.shares import BatchShares

EXAMPLES = Path(__file__).parents[2] / "examples"
RANDOM = np.random.default_rng(0)
BATCHES = [(RANDOM.random((n, 3), "f"), RANDOM.random(n, "f")) for n in [11] * 8 + [2, 1]]


def gradient(w, batch):
    error = batch[0] @ w - batch[1]
    return error @ batch[0] / len(error), {"loss": (error**2).mean(), "over": (error > 0).sum()}


def update(w, grad):
    return w - 0.3 * grad


def host(name, downloads=10**9):
    """A device that is lost after so many downloads."""
    left = iter(range(downloads))

    class Mortal(NumpyLibrary):
        def download(self, array):
            if next(left, None) is None:
                raise sf.DeviceLostError("unplugged")
            return super().download(array)

    return with_engine(loop_device("cpu"), Mortal(), name)


def trains_as_one_device_would(trainer):
    w = np.zeros(3, "f")
    found, ys = trainer.run(w, iter(BATCHES))
    for batch, loss, over in zip(BATCHES, ys["loss"], ys["over"], strict=True):
        grad, y = gradient(w, batch)
        w = update(w, grad)
        assert (loss, over) == (pytest.approx(y["loss"], rel=1e-4), y["over"])
    np.testing.assert_allclose(found, w, rtol=1e-5)


def test_unequal_shares_give_the_whole_batchs_mean():
    trains_as_one_device_would(sf.DataParallel(gradient, update, [host(n) for n in "abc"]))


def test_shares_may_change_in_the_middle_of_a_run(monkeypatch):
    speeds = itertools.cycle([(1, 3), (3, 1)])

    def reconsider(self, rows, devices):
        self._speeds = dict(zip(devices, next(speeds), strict=True))

    monkeypatch.setattr(BatchShares, "reconsider", reconsider)
    monkeypatch.setattr(parallel, "_KEPT_BYTES", 2 * 11 * 16)
    trains_as_one_device_would(sf.DataParallel(gradient, update, [host("a"), host("b")]))


def test_a_lost_devices_share_moves():
    trainer = sf.DataParallel(gradient, update, [host("a", 10), host("b"), host("c")])
    with pytest.warns(RuntimeWarning, match="a failed: unplugged; going on with b, c"):
        trains_as_one_device_would(trainer)
    assert trainer.report.lost == {"a": "unplugged"}


@pytest.mark.parametrize(
    ("lives", "message"), [([7], "unplugged"), ([0, 7], "every device has failed")]
)
def test_losing_every_device_keeps_the_state(lives, message):
    trainer = sf.DataParallel(gradient, update, [host(f"d{n}", n) for n in lives])
    with pytest.warns(RuntimeWarning) as caught, pytest.raises(sf.DeviceLostError, match=message):
        trainer.run(np.zeros(3, "f"), BATCHES)
    assert trainer.report.steps == 3 and "CPU repeated the 3 steps" in str(caught[-1].message)
    expected = sf.DataParallel(gradient, update, "cpu").run(np.zeros(3, "f"), BATCHES[:3])[0]
    np.testing.assert_array_equal(trainer.run(None, [])[0], expected)


@pytest.mark.parametrize("second", ["cpu", "lavapipe"])
def test_an_interrupt_keeps_every_finished_step(second, monkeypatch):
    """It strikes at each exchange in turn, of a step after the checked ones."""
    devices, send = [host("a"), loop_device(second)], shared_step._Exchange.send
    trainer, start = sf.DataParallel(gradient, update, devices), np.zeros(3, "f")
    expected = trainer.run(start, BATCHES[:8])[0]

    def batches(sends):
        yield from BATCHES[:5]
        left = itertools.count(sends, -1)

        def interrupted(*arguments):
            if not next(left):
                raise KeyboardInterrupt
            send(*arguments)

        monkeypatch.setattr(shared_step._Exchange, "send", interrupted)
        yield from BATCHES[5:8]

    for sends in range(4):
        with pytest.raises(KeyboardInterrupt):
            trainer.run(start, batches(sends))
        assert trainer.report.steps == 5
        np.testing.assert_allclose(trainer.run(None, BATCHES[5:8])[0], expected, rtol=1e-5)


def test_a_loaders_error_keeps_the_steps_before_it():
    def batches():
        x, y = map(np.copy, BATCHES[0])
        for x[:], y[:] in BATCHES[:4]:
            yield x, y
        raise OSError("unreadable")

    trainer = sf.DataParallel(gradient, update, [host("a", 12), host("b")])
    with pytest.warns(RuntimeWarning, match="a failed"), pytest.raises(OSError, match="unreadable"):
        trainer.run(np.zeros(3, "f"), batches())
    expected = sf.DataParallel(gradient, update, "cpu").run(np.zeros(3, "f"), BATCHES[:4])[0]
    np.testing.assert_allclose(trainer.run(None, [])[0], expected, rtol=1e-5)


def test_a_nan_is_traced_to_its_step():
    batches = [*BATCHES[:5], (BATCHES[5][0] * np.nan, BATCHES[5][1]), *BATCHES[6:]]
    with pytest.raises(sf.NonFiniteError, match="state turned non-finite in step 5,") as caught:
        sf.DataParallel(gradient, update, [host("a"), host("b")]).run(np.zeros(3, "f"), batches)
    state, ys = sf.DataParallel(gradient, update, "cpu").run(np.zeros(3, "f"), BATCHES[:5])
    np.testing.assert_allclose(caught.value.state, state, rtol=1e-5)
    np.testing.assert_array_equal(caught.value.outputs["over"], ys["over"])


def test_an_update_in_float64_needs_none_on_the_devices():
    def corrected(state, grad):
        return (state[0] - grad / (1 - 0.9 ** (state[1] + 1))).astype("f"), state[1] + 1

    state = start = np.zeros(3, "f"), np.array(0)
    for batch in BATCHES[:4]:
        state = corrected(state, gradient(state[0], batch)[0])
    devices = [loop_device("lavapipe"), host("b")]
    trainer = sf.DataParallel(lambda s, batch: gradient(s[0], batch), corrected, devices)
    np.testing.assert_allclose(trainer.run(start, BATCHES[:4])[0][0], state[0], rtol=1e-4)
    assert len(trainer.report.shares) == 2


def test_only_gradients_travel_and_they_leave_during_the_backward_pass(monkeypatch):
    def layers(ws, x):
        hidden = x @ ws[0]
        error = hidden @ ws[1]
        last = hidden.T @ error
        return [x.T @ (error @ ws[1].T), last], None

    events = []

    class Recording(NumpyLibrary):
        def upload(self, array):
            events.extend([("up", array.shape)] * (array.ndim > 0))
            return array

        def download(self, array):
            events.append(("down", array.shape))
            return super().download(array)

    def record(name, owner, method):
        original = getattr(owner, method)

        def recording(self, *arguments):
            if self._library is library if name == "start" else not arguments[0].start:
                events.append((name,))
            return original(self, *arguments)

        monkeypatch.setattr(owner, method, recording)

    library = Recording()
    record("start", replica._InterpretedFunction, "start")
    record("send", shared_step._Exchange, "send")
    monkeypatch.setattr(stages, "LEAST_BUCKET_VALUES", 1)
    monkeypatch.setattr(parallel, "CHECKPOINT_SECONDS", 1e9)
    devices = [with_engine(loop_device("cpu"), library, "a"), host("b")]
    trainer = sf.DataParallel(layers, lambda ws, gs: list(map(update, ws, gs)), devices)
    trainer.run([np.ones((3, 5), "f") / 9, np.ones((5, 7), "f") / 9], np.ones((4, 8, 3), "f") / 9)
    first = [event for event in events[2:] if event[0] != "up"][:6]
    assert first == [
        ("start",),
        ("down", (5, 7)),
        ("start",),
        ("send",),
        ("down", (3, 5)),
        ("send",),
    ]
    # Each weight goes up and comes down once, and its gradient once a step.
    assert events.count(("up", (5, 7))) == events.count(("down", (5, 7))) == 1 + 4
    assert {event[1] for event in events if len(event) > 1} == {(4, 3), (3, 5), (5, 7)}


def sizes(shares, rows, names):
    return {name: len(span) for name, span in shares.split(range(rows), list(names)).items()}


def test_shares_follow_speed():
    shares, speeds = BatchShares(), {"fast": 3, "slow": 1}
    for _ in range(100):
        for name, rows in sizes(shares, 100, speeds).items():
            shares.observe(name, rows, rows / speeds[name])
        shares.reconsider(100, list(speeds))
    assert sizes(shares, 100, speeds) == {"fast": 75, "slow": 25}


def test_no_share_of_a_larger_batch_is_a_single_row():
    shares, times = BatchShares(), {"fast": 1, "slow": 500, "slower": 900}
    for _ in range(8):
        for name, seconds in times.items():
            shares.observe(name, 1, seconds)
    shares.reconsider(16, list(times))
    assert sizes(shares, 16, times) == {"fast": 12, "slow": 2, "slower": 2}
    assert [sizes(shares, rows, times) for rows in (1, 3)] == [{"fast": 1}, {"fast": 3}]


ACROSS_ROWS = [
    lambda x: x * 2 + np.arange(x.size, dtype="f").reshape(x.shape),
    lambda x: x - x.mean(0),
    lambda x: x / (1 + abs(x).max(0)) + x.min(-1, keepdims=True),
    lambda x: x + (1 + x / 99).prod(0),
    lambda x: x.T,
    lambda x: x.reshape(-1, 1) if x.size < 50 else x[:3],
    lambda x: x.reshape(2, -1) if x.size % 2 == 0 else x,
    lambda x: x[::-1],
    lambda x: x[len(x) // 2 :],
    lambda x: x[:, ::2],
    lambda x: np.concatenate([x, x * x])[:60],
    lambda x: np.concatenate([x, x[:1]], 0),
    lambda x: np.tanh(x @ x.T),
    lambda x: np.tanh(x.T @ x + (2 * x).T @ x),
    lambda x: x[:, :1] - x[:, 0],
    lambda x: np.cumsum(x, 0),
    lambda x: x[np.arange(len(x)) * 2 % len(x)],
    lambda x: np.take_along_axis(x, np.arange(len(x))[:, None] % x.shape[1], 1),
]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(ACROSS_ROWS), min_size=1, max_size=5), st.integers(4, 9))
def test_any_function_of_the_batch_gives_one_devices_result(functions, rows):
    def compose(w, x):
        y = functools.reduce(lambda value, function: function(value), functions, x * w)
        return y.sum(), y

    batch = np.random.default_rng(rows).standard_normal((rows, 4))
    trainer = sf.DataParallel(compose, update, [host(name) for name in "abc"])
    w, ys = trainer.run(np.ones(4), [batch])
    total, y = compose(np.ones(4), batch)
    np.testing.assert_allclose(ys[0], y, atol=1e-9)
    np.testing.assert_allclose(w, update(np.ones(4), total), atol=1e-9)


def test_a_mean_may_be_as_long_as_a_share():
    trainer = sf.DataParallel(lambda w, x: (x.mean(0), None), update, [host("a"), host("b")])
    w, _ = trainer.run(np.zeros(3, "f"), np.ones((1, 6, 3), "f"))
    np.testing.assert_allclose(w, -0.3)


@pytest.mark.parametrize("wanted", ["cpu, reference", "auto"])
def test_devices_are_named_as_elsewhere(wanted):
    with sf.configure(device="cpu,reference"):
        trainer = sf.DataParallel(gradient, update, wanted)
    trainer.run(np.zeros(3, "f"), BATCHES[:1])
    assert set(trainer.report.shares) == {"cpu", "reference"}


def train_in_torch(model, loss, optimizer, batches):
    losses = []
    for x, y in batches:
        optimizer.zero_grad()
        losses.append(loss(model(x), y))
        losses[-1].backward()
        optimizer.step()
    return [value.item() for value in losses]


def assert_same_weights(model, expected, **tolerances):
    for name, tensor in expected.state_dict().items():
        np.testing.assert_allclose(model.state_dict()[name], tensor, err_msg=name, **tolerances)


@pytest.mark.parametrize(
    ("kind", "second"),
    [
        *((kind, "cpu") for kind in ("sum", "weights", "ignored", "contrastive")),
        ("batch norm", "lavapipe"),
        *(pytest.param("batch norm", *gpu.values, marks=gpu.marks) for gpu in GPUS),
    ],
)
def test_any_loss_gives_one_devices_weights(kind, second):
    torch = pytest.importorskip("torch")
    import surefoot.torch

    nn, cross_entropy = torch.nn, torch.nn.functional.cross_entropy
    torch.manual_seed(0)
    x, y = torch.randint(9, (4, 11, 2)), torch.randint(3, (4, 11))
    if kind == "ignored":  # all of the first share's
        y[:, :6] = -100
    loss = {
        "sum": nn.CrossEntropyLoss(reduction="sum"),
        "weights": nn.CrossEntropyLoss(torch.tensor([0.1, 1.0, 9.0])),
        "contrastive": lambda z, _: cross_entropy(z @ z.T, torch.arange(len(z))),
    }.get(kind, cross_entropy)
    middle = nn.BatchNorm1d(6) if kind == "batch norm" else nn.Tanh()
    model = nn.Sequential(nn.Embedding(9, 3), nn.Flatten(), middle, nn.Linear(6, 3))
    alone = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (model, alone)]
    devices = [host("a"), loop_device(second)]
    trainer = surefoot.torch.DataParallel.from_module(model, loss, optimizers[0], devices)
    _, losses = trainer.run(model, (x, y))
    expected = train_in_torch(alone, loss, optimizers[1], zip(x, y, strict=True))
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    assert_same_weights(model, alone, atol=1e-5)


def test_an_iterator_may_read_and_write_the_model():
    torch = pytest.importorskip("torch")
    import surefoot.torch

    def batches(model, optimizer):
        for n, (x, _) in enumerate(BATCHES[:8]):
            x = torch.from_numpy(x)
            if n == 2:
                model.weight.data.fill_(0.5)
            if n == 4:
                optimizer.param_groups[0]["lr"].fill_(0.2)
            yield x, 2 * model(x).detach() if n == 6 else x[:, :1]

    model, loss = torch.nn.Linear(3, 1), torch.nn.MSELoss()
    alone = copy.deepcopy(model)
    ours, theirs = (torch.optim.SGD(m.parameters(), torch.tensor(0.1)) for m in (model, alone))
    trainer = surefoot.torch.DataParallel.from_module(model, loss, ours, [host("a"), host("b")])
    _, losses = trainer.run(model, batches(model, ours))
    expected = train_in_torch(alone, loss, theirs, batches(alone, theirs))
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    assert_same_weights(model, alone, atol=1e-5)
    with pytest.raises(sf.SurefootError, match="another module"):
        trainer.run(alone, batches(alone, theirs))


@pytest.mark.parametrize("across_rows", [False, True])
def test_an_inner_loop_is_split_if_its_rows_are_separate(across_rows):
    jax = pytest.importorskip("jax")
    import surefoot.jax

    def loss(w, xs):
        def cell(h, x):
            h = jax.numpy.tanh(h @ w + x)
            return (h - h.mean(0) if across_rows else h), h

        return jax.lax.scan(cell, jax.numpy.zeros_like(xs[:, 0]), xs.swapaxes(0, 1))[1].std()

    def gradient(w, xs):
        return jax.value_and_grad(loss)(w, xs)[::-1]

    w, xs = RANDOM.random((3, 3), "f") / 3, RANDOM.random((7, 40, 3), "f")
    devices = [host("a"), loop_device("cpu" if across_rows else "lavapipe")]
    trainer = surefoot.jax.DataParallel(gradient, update, devices)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found, ys = trainer.run(w, [xs])
    assert ["loop cannot be split" in str(each.message) for each in caught] == [True] * across_rows
    grad, y = jax.jit(gradient)(w, xs)
    np.testing.assert_allclose(found, update(w, grad), atol=1e-5)
    np.testing.assert_allclose(ys, [y], rtol=1e-5)


@pytest.fixture(scope="module")
def two_adapters(tmp_path_factory):
    """Two copies of lavapipe's driver file are two adapters, each in a worker of its own."""
    drivers = sorted(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))
    if not drivers:
        pytest.skip("lavapipe is a Linux driver")
    folder = tmp_path_factory.mktemp("drivers")
    copies = [str(shutil.copy(drivers[0], folder / f"{n}.json")) for n in range(2)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BatchShares, "reconsider", lambda *_: None)  # which compiles again
        patch.setenv("VK_ICD_FILENAMES", ":".join(copies))
        registry.forget()
        registry._isolated.clear()
        yield ["wgpu:0", "wgpu:1"]
    registry.forget()
    registry._isolated.clear()


def test_a_cnn_trains_to_one_devices_weights_and_outlives_an_adapter(two_adapters):
    cnn_trains_alike(two_adapters, channels=2, rows=12, steps=7)


def cnn_trains_alike(devices, channels, rows, steps):
    """The first device's worker is killed before the last step but one."""
    torch = pytest.importorskip("torch")
    import surefoot.torch

    nn = torch.nn
    torch.manual_seed(0)
    batches = torch.rand(steps, rows, 1, 28, 28), torch.randint(10, (steps, rows))
    model = nn.Sequential(
        *(nn.Conv2d(1, channels, 3), nn.ReLU(), nn.Conv2d(channels, 2 * channels, 3), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Dropout(0.25), nn.Flatten(), nn.Linear(288 * channels, 4 * channels)),
        *(nn.ReLU(), nn.Dropout(0.5), nn.Linear(4 * channels, 10), nn.LogSoftmax(1)),
    )
    alone = copy.deepcopy(model)
    optimizer, own = (torch.optim.Adadelta(each.parameters()) for each in (model, alone))

    def step(alone, batch):
        own.zero_grad()
        loss = nn.functional.nll_loss(alone(batch[0]), batch[1])
        loss.backward()
        own.step()
        return alone, loss

    def unplugging():
        for number, batch in enumerate(zip(*batches, strict=True)):
            if number == steps - 2:
                psutil.Process(registry.open_device(devices[0]).worker.pid).kill()
            yield batch

    torch.manual_seed(1)
    _, expected = surefoot.torch.Loop(step, "cpu").run(alone, inputs=batches)
    torch.manual_seed(1)
    trainer = surefoot.torch.DataParallel.from_module(model, nn.NLLLoss(), optimizer, devices)
    with pytest.warns(RuntimeWarning, match=f"{devices[0]} failed.*going on with") as caught:
        _, losses = trainer.run(model, unplugging())
    assert len(caught) == 1 and trainer.report.shares == {devices[1]: rows}
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    assert_same_weights(model, alone, atol=1e-4)


def digits_reach_95_percent(framework, devices):
    train = runpy.run_path(str(EXAMPLES / f"digits_{framework}.py"))["train"]
    alone, curve, report = train(devices[:1], steps=200)
    together, shared_curve, shared = train(devices, steps=200)
    assert report.device == devices[0] and set(shared.shares) == set(devices) and not shared.lost
    assert min(alone, together) >= 0.95
    np.testing.assert_allclose(shared_curve, curve, atol=2e-3)


def test_digits_on_one_adapter_and_on_two(two_adapters):
    digits_reach_95_percent("jax", two_adapters)


def test_digits_on_an_adapter_and_beside_the_cpu(two_adapters):
    """The CNN above is torch's case on two."""
    digits_reach_95_percent("torch", [two_adapters[0], "cpu"])


@pytest.mark.gpu
@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_digits_on_a_card_and_beside_the_cpu(framework):
    digits_reach_95_percent(framework, ["wgpu:0", "cpu"])
