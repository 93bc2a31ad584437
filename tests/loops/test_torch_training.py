"""Optimisers, loaders, gradients and changes between runs, in a graph and in torch itself."""

import copy
import functools
import io
import itertools
import warnings

import pytest
import torch
from support.training import close, eagerly, training_step
from torch import nn, optim
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import surefoot as sf
import surefoot.torch as st
from surefoot._loop import loop as loop_module

both_ways = pytest.mark.parametrize("name", ["reference", "cpu"])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def batches(count=6):
    return [(torch.randn(5, 3), torch.randn(5, 2)) for _ in range(count)]


class Counting(optim.Adam):
    def step(self):
        return super().step(lambda: None)


OPTIMIZERS = [
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "maximize": True}),
    (optim.Adam, {"amsgrad": True, "weight_decay": 0.1, "betas": (0.5, 0.6), "foreach": True}),
    (optim.AdamW, {"weight_decay": 0.5, "fused": torch.__version__ >= "2.4"}),
    (optim.RMSprop, {}),
    (optim.RMSprop, {"centered": True, "momentum": 0.5, "weight_decay": 0.1, "alpha": 0.7}),
    (optim.Adagrad, {"lr_decay": 0.3, "initial_accumulator_value": 0.2, "weight_decay": 0.1}),
    (optim.Adadelta, {"rho": 0.5, "eps": 1e-2, "weight_decay": 0.1}),
    (Counting, {}),
]


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_a_stock_optimiser_and_its_state_dict(kind, options):
    def make(model):
        groups = [{"params": [model.weight], "lr": 0.02}, {"params": [model.bias, unused]}]
        return kind(groups, lr=0.05, **options)

    model, unused, data = nn.Linear(3, 2), nn.Parameter(torch.ones(1)), batches(9)
    twin = copy.deepcopy(model)
    ours, theirs = make(model), make(twin)
    expected = eagerly(training_step(twin, theirs), data)
    found = st.Loop(training_step(model, ours), "reference").run((), 6, iter(data))[1]
    torch.save(ours.state_dict(), file := io.BytesIO())
    (resumed := make(model)).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    close(torch.cat([found, eagerly(training_step(model, resumed), data[6:])]), expected)
    torch.testing.assert_close(resumed.state_dict()["state"], theirs.state_dict()["state"])
    assert resumed.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]


def test_only_an_old_schedulers_count_of_steps_may_change():
    model = nn.Linear(3, 2)
    optimizer = optim.SGD(model.parameters(), 0.1)

    def counted():
        optimizer._step_count += 1
        optim.SGD.step(optimizer)

    optimizer.step, optimizer._step_count = counted, 0
    loop = st.Loop(training_step(model, optimizer), "reference")
    with pytest.raises(sf.SurefootError, match="_step_count"):
        loop.run((), inputs=iter(batches()))
    counted._with_counter = True
    assert len(loop.run((), inputs=iter(batches()))[1]) == 6


def test_another_optimiser_is_refused_with_the_list():
    model = nn.Linear(3, 2)
    with pytest.raises(sf.SurefootError, match=r"NAdam cannot .* Adadelta, Adagrad, Adam, AdamW"):
        st.Loop(training_step(model, optim.NAdam(model.parameters()))).run((), 1, iter(batches()))


@both_ways
def test_epochs_of_a_loader_with_a_scheduler_compile_twice(name, monkeypatch):
    placed, kind = [], loop_module.PlacedProgram
    monkeypatch.setattr(loop_module, "PlacedProgram", lambda *a: placed.append(0) or kind(*a))
    data = TensorDataset(torch.randn(22, 3), torch.randn(22, 2))

    def train(model, wrap):
        optimizer = optim.Adam(model.parameters(), 0.1)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        epoch, losses = wrap(training_step(model, optimizer)), []
        torch.manual_seed(1)
        for _ in range(3):
            losses.append(epoch(DataLoader(data, 5, shuffle=True)))
            scheduler.step()
        return torch.cat(losses)

    def looped(step):
        loop = st.Loop(step, name)
        return lambda loader: loop.run((), inputs=loader)[1]

    model = nn.Sequential(nn.Linear(3, 2, bias=False), nn.BatchNorm1d(2))
    twin = copy.deepcopy(model)
    close(train(model, looped), train(twin, lambda step: lambda loader: eagerly(step, loader)))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert len(placed) == (2 if name == "reference" else 0)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.LeakyReLU())
        self.scale, self.mask = 1.0, torch.ones(4)

    def forward(self, x):
        return self.layers(x) * self.mask * self.scale


@both_ways
def test_changes_to_modules_between_runs_are_seen(name):
    model, criterion = Masked(), nn.CrossEntropyLoss()
    x, labels = torch.randn(1, 6, 3), torch.randint(4, (1, 6))
    loop = st.Loop(lambda m, batch: (m, criterion(m(batch[0]), batch[1])), name)
    changes = [
        lambda: None,
        lambda: model.layers.__setitem__(0, nn.Linear(3, 4)),
        lambda: setattr(model.layers[1], "negative_slope", 0.5),
        lambda: model.layers.append(nn.Tanh()),
        lambda: setattr(model, "scale", 3.0),
        lambda: setattr(model, "mask", torch.rand(4)),
        lambda: model.mask.mul_(2),
        lambda: setattr(criterion, "label_smoothing", 0.3),
        lambda: model.register_forward_hook(lambda _, __, y: -y),
    ]
    for change in changes:
        change()
        close(loop.run(model, inputs=(x, labels))[1][0], criterion(model(x[0]), labels[0]))


def test_what_a_parameter_carries_is_seen_to_change():
    weight, options = nn.Parameter(torch.ones(())), {"factor": 2}
    weight.scale = 3
    weight.register_hook(lambda grad: grad * options["factor"])
    loop = st.Loop(
        lambda s, _: (s, *torch.autograd.grad(weight * weight.scale, weight)), "reference"
    )
    assert loop.run((), 1)[1] == 6
    options["factor"] = 5
    assert loop.run((), 1)[1] == 15
    weight.scale = 4
    assert loop.run((), 1)[1] == 20


@both_ways
def test_a_step_that_counts_in_python_is_refused_and_nothing_is_trained(name):
    model, counter = nn.Linear(3, 2), itertools.count(1)
    optimizer, before = optim.SGD(model.parameters(), 0.1), model.weight.detach().clone()
    train = training_step(model, optimizer)

    def step(state, batch):
        if next(counter) % 10 == 0:
            model.weight.data.zero_()
        return train(state, batch)

    with pytest.raises(sf.SurefootError, match="the step changes counter"):
        st.Loop(step, name).run((), inputs=iter(batches()))
    assert torch.equal(model.weight, before)


@both_ways
def test_a_tensor_that_passes_outside_the_state_is_refused(name):
    kept = {"hidden": torch.zeros(2)}

    def step(x):
        kept["hidden"] = kept["hidden"] * x
        return x + kept["hidden"]

    with pytest.raises(sf.SurefootError, match=r"different each time.*kept\['hidden'\]"):
        st.loop(step, torch.ones(2), 3, name)


def test_weights_that_only_the_first_call_sets_are_refused():
    model = nn.Linear(3, 2)

    def forward(x):
        if not hasattr(model, "ready"):
            model.ready = bool(model.bias.data.copy_(x[0, :2]).numel())
        return model(x)

    step = training_step(forward, optim.SGD(model.parameters(), 0.1))
    with pytest.raises(sf.SurefootError, match=r"first call changed Linear\.bias"):
        st.Loop(step).run((), inputs=iter(batches()))


def test_a_tensor_that_the_first_call_makes_may_not_be_changed():
    kept = {}

    def step(x):
        return x + kept.setdefault("total", torch.zeros(2)).add_(x)

    with pytest.raises(sf.SurefootError, match="first call made"):
        st.loop(step, torch.ones(2), 3, "cpu")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: nn.LazyLinear(2), "call LazyLinear once before"),
        (lambda: nn.Linear(3, 2).bfloat16(), "results in bfloat16"),
    ],
)
def test_a_model_that_cannot_be_run_is_explained(model, message):
    model = model()
    with pytest.raises(sf.SurefootError, match=message):
        st.jit(lambda x: model(x.to(model.weight.dtype)))(torch.ones(3))


def gan(first, second):
    for_first, for_second = (optim.SGD(m.parameters(), 0.1) for m in (first, second))

    def step(state, batch):
        second.zero_grad(set_to_none=False)
        second(batch[1]).square().mean().backward()
        fake = first(batch[0])
        (second(fake.detach()) - 1).square().mean().backward()
        for_second.step()
        first.zero_grad()
        loss = second(fake).square().mean()
        loss.backward()
        for_first.step()
        return state, loss

    return step


def head_only(first, second):
    return training_step(nn.Sequential(first, second), optim.SGD(second.parameters(), 0.1))


def clearing_last(first, second):
    optimizer = optim.SGD([*first.parameters(), *second.parameters()], 0.1, weight_decay=0.1)

    def step(state, batch):
        loss = functional.mse_loss(first(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        return state, loss

    return step


@both_ways
@pytest.mark.parametrize("make", [gan, head_only, clearing_last])
def test_a_gradient_that_is_left_but_never_used(make, name):
    model, data = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2)), batches()
    twin = copy.deepcopy(model)
    close(st.Loop(make(*model), name).run((), inputs=iter(data))[1], eagerly(make(*twin), data))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert all(parameter.grad is None for parameter in model.parameters())


def clips_the_backbone_too(first, second):
    optimizer = optim.SGD(second.parameters(), 0.1)
    everything = [*first.parameters(), *second.parameters()]
    optimizer.register_step_pre_hook(lambda *_: [nn.utils.clip_grad_norm_(everything, 1), None][1])
    return training_step(nn.Sequential(first, second), optimizer)


def steps_on_the_last_gradient(first, _):
    optimizer = optim.SGD(first.parameters(), 0.1)

    def step(state, batch):
        optimizer.step()
        optimizer.zero_grad()
        functional.mse_loss(first(batch[0]), batch[1]).backward()
        return state, None

    return step


@pytest.mark.parametrize("make", [clips_the_backbone_too, steps_on_the_last_gradient])
def test_a_gradient_that_is_left_and_used_is_refused(make):
    with pytest.raises(sf.SurefootError, match="lasts from one step to the next"):
        st.Loop(make(nn.Linear(3, 2), nn.Linear(2, 2))).run((), inputs=iter(batches()))


def test_on_the_cpu_the_bits_are_torchs_own_and_any_operator_runs():
    def loss(y, target):
        return functional.mse_loss(y, target) + y[y > 0].lgamma().sum()

    model, data = nn.Linear(3, 2), batches(20)
    twin = copy.deepcopy(model)
    ours, theirs = (training_step(m, optim.AdamW(m.parameters()), loss) for m in (model, twin))
    loop = st.Loop(ours)
    assert torch.equal(loop.run((), inputs=iter(data))[1], eagerly(theirs, data))
    assert (loop.report.device, loop.report.method) == ("cpu", "called in torch")


@both_ways
def test_a_nan_leaves_the_model_at_its_last_finite_step(name):
    model, data = nn.Linear(3, 2), batches(30)
    data[17][0][0, 0], twin = torch.nan, copy.deepcopy(model)
    ours, theirs = (training_step(m, optim.SGD(m.parameters(), 0.1)) for m in (model, twin))
    with pytest.raises(FloatingPointError, match=r"Linear\.weight.* step 17") as caught:
        st.Loop(ours, name).run((), inputs=iter(data))
    close(caught.value.outputs, eagerly(theirs, data[:17]))
    close(model.weight, twin.weight)


@both_ways
def test_writing_to_the_state_and_the_inputs_reaches_nothing_of_the_callers(name):
    def step(state, x):
        state["a"].add_(x.mul_(2))
        return {"a": state["a"], "b": state["a"], "n": state["n"] + 1}, (state["b"], 1.5)

    state, xs = {"a": torch.zeros(2), "b": torch.ones(2), "n": 0}, torch.ones(9, 2)
    final, (seen, numbers) = st.Loop(step, name).run(state, inputs=xs)
    assert seen[:, 0].tolist() == [1, *range(2, 18, 2)] and numbers.tolist() == [1.5] * 9
    assert (final["n"], state["a"].sum(), xs.sum()) == (9, 0, 18)


@both_ways
def test_a_step_may_return_the_gradient_that_the_next_one_clears(name):
    def make(model):
        train = clearing_first(model)
        return lambda state, batch: (train(state, batch)[0], model.bias.grad)

    def clearing_first(model):
        optimizer = optim.SGD(model.parameters(), 0.1)
        optimizer.zero_grad = functools.partial(optimizer.zero_grad, set_to_none=False)
        return training_step(model, optimizer)

    model, data = nn.Linear(3, 2), batches(20)
    plain = make(copy.deepcopy(model))
    expected = torch.stack([plain((), batch)[1].clone() for batch in data])
    close(st.Loop(make(model), name).run((), inputs=iter(data))[1], expected)


@both_ways
def test_a_step_may_add_a_parameter_to_its_input_in_place(name):
    def make(model):
        return training_step(
            lambda x: model(x.add_(model.weight[0])), optim.SGD(model.parameters(), 0.1)
        )

    model, data = nn.Linear(3, 2), batches(12)
    expected = eagerly(make(copy.deepcopy(model)), copy.deepcopy(data))
    close(st.Loop(make(model), name).run((), inputs=iter(data))[1], expected)


def test_a_replayed_step_may_change_the_strides_of_its_state():
    def step(x):
        return (x.reshape(-1).cumsum(0).reshape(3, 3) / 9 + torch.rand(3, 3)).T

    found = []
    for name in ("cpu", "reference"):
        torch.manual_seed(0)
        found.append(st.loop(step, torch.ones(3, 3), 20, name))
    close(*found)


@both_ways
@pytest.mark.parametrize(
    "use",
    [
        lambda model, _: model.weight.data.fill_(5),
        lambda model, _: model(torch.ones(3)),
        lambda model, _: model.state_dict(),
        lambda _, scale: scale.mul_(2),
    ],
)
def test_an_iterable_that_uses_the_model_is_refused(use, name):
    model, scale, data = nn.Linear(3, 2), torch.ones(()), batches()
    twin = copy.deepcopy(model)

    def make(model, scale):
        return training_step(lambda x: model(x) * scale, optim.SGD(model.parameters(), 0.1))

    def items():
        for n, batch in enumerate(data):
            assert model.weight.size(0) == 2 and model.weight.device.type == "cpu"
            if n == 4:
                use(model, scale)
            yield batch

    loop = st.Loop(make(model, scale), name)
    with pytest.raises(sf.SurefootError, match="read ahead of the steps"):
        loop.run((), inputs=items())
    eagerly(make(twin, 1), data[: loop.report.steps])
    close(model.weight, twin.weight)


@both_ways
@pytest.mark.parametrize("training", [False, True])
def test_a_stock_transformer_takes_masks(training, name):
    model = nn.Transformer(4, 2, 1, 1, 4, 0.0, batch_first=True).train(training)
    x, padding = torch.randn(2, 3, 4), torch.arange(3) >= torch.tensor([[3], [2]])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    masks["tgt_mask"] = model.generate_square_subsequent_mask(3)
    with torch.inference_mode(not training), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*nested tensors")
        close(st.jit(model, name)(x, x, **masks), model(x, x, **masks))


@both_ways
def test_a_sparse_embedding_trains(name):
    model = nn.Embedding(7, 2, sparse=True)
    twin, data = copy.deepcopy(model), [(torch.randint(7, (5,)), y) for _, y in batches()]
    ours, theirs = (training_step(m, optim.SGD(m.parameters(), 0.5)) for m in (model, twin))
    close(st.Loop(ours, name).run((), inputs=iter(data))[1], eagerly(theirs, data))


@both_ways
@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_a_compiled_model_trains(name):
    model, data = nn.Linear(3, 2), batches()
    twin = copy.deepcopy(model)
    step = training_step(torch.compile(model, backend="eager"), optim.SGD(model.parameters(), 0.1))
    expected = eagerly(training_step(twin, optim.SGD(twin.parameters(), 0.1)), data)
    close(st.Loop(step, name).run((), inputs=iter(data))[1], expected)


def reseeding(x):
    with torch.random.fork_rng():
        torch.manual_seed(5)
        return x + torch.rand(2, 2)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (reseeding, "seeding torch"),
        (lambda x: x * x.sum().item(), r"Python at .*test_torch_training\.py:\d+"),
        (lambda x: torch.autocast("cpu")(torch.mm)(x, x).float() + x, "leave autocast out"),
    ],
)
def test_a_refusal_names_its_cause(step, message):
    with pytest.raises(sf.SurefootError, match=message):
        st.loop(step, torch.ones(2, 2), 2, "reference")


def test_batches_in_the_wrong_place_are_explained():
    loop = st.Loop(training_step(model := nn.Linear(3, 2), optim.SGD(model.parameters(), 0.1)))
    with pytest.raises(TypeError, match="pass batches as inputs="):
        loop.run((), DataLoader(batches()))
    with pytest.raises(TypeError, match=r"iter\(batches\)"):
        loop.run((), inputs=batches(2))


def test_a_tensor_that_a_hook_stores_is_warned_of():
    model, features = nn.Linear(3, 2), {}
    model.register_forward_hook(lambda _, __, y: features.update(last=y))
    with pytest.warns(RuntimeWarning, match=r"features\['last'\], which is not kept up to date"):
        st.jit(model, "reference")(torch.ones(3))
