import copy
import functools

import pytest
import torch
from support.loop_devices import loop_device, rk4_steps
from support.training import close, training_step
from torch import nn
from torch.nn import functional

import surefoot as sf
import surefoot.torch as st


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def trains_as_torch_does(model, optimizers, loss, batches, device):
    twin = copy.deepcopy(model)
    eager = training_step(twin, optimizers[1](twin.parameters()), loss)
    expected = torch.stack([eager((), batch)[1].detach() for batch in zip(*batches, strict=True)])
    loop = st.Loop(training_step(model, optimizers[0](model.parameters()), loss), device)
    _, first = loop.run(model, inputs=[part[:7] for part in batches])
    same, rest = loop.run(None, inputs=[part[7:] for part in batches])
    assert same is model and loop.report.device == device.info.name
    close(torch.cat([first, rest]), expected)
    for ours, theirs in zip(model.state_dict().values(), twin.state_dict().values(), strict=True):
        close(ours, theirs)


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.01)


def test_logistic_regression(device):
    batches = torch.randn(30, 256, 64), (torch.rand(30, 256, 1) > 0.5).float()
    loss = functional.binary_cross_entropy_with_logits
    trains_as_torch_does(nn.Linear(64, 1), (sgd, sgd), loss, batches, device)


def test_mlp_with_cross_entropy_and_adam(device):
    model = nn.Sequential(nn.Linear(20, 24), nn.ReLU(), nn.Linear(24, 10))
    adams = lambda p: st.Adam(p, 1e-2), lambda p: torch.optim.Adam(p, 1e-2)
    batches = torch.randn(30, 32, 20), torch.randint(0, 10, (30, 32))
    trains_as_torch_does(model, adams, functional.cross_entropy, batches, device)


def test_gradient_of_rk4(device):
    start = torch.randn(16, 2)

    def step(constants, _):
        constants = constants.detach().requires_grad_()

        def slope(p):
            pull = constants[0] * (1 - p[:, 0] ** 2) * p[:, 1] - constants[1] * p[:, 0]
            return torch.stack([p[:, 1], pull], dim=1)

        p = start
        for _ in range(rk4_steps(device)):
            a = slope(p)
            b = slope(p + 0.05 * a)
            c = slope(p + 0.05 * b)
            p = p + (a + 2 * b + 2 * c + slope(p + 0.1 * c)) / 60
        loss = (p**2).mean()
        return constants - 0.1 * torch.autograd.grad(loss, constants)[0], loss

    expected = torch.tensor([0.5, 1.0])
    found, losses = st.Loop(step, device).run(expected, 20)
    for _ in range(20):
        expected, loss = step(expected, None)
    close(found, expected)
    close(losses[-1], loss)


def test_embeddings_norms_and_running_statistics():
    model = nn.Sequential(
        *(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(12, 8, bias=False), nn.BatchNorm1d(8)),
        *(nn.GELU(), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 2)),
    )
    batches = torch.randint(0, 9, (10, 16, 3)), torch.randn(10, 16, 2)
    trains_as_torch_does(model, (sgd, sgd), functional.mse_loss, batches, loop_device("reference"))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.norm = nn.LSTM(4, 6, batch_first=True), nn.GroupNorm(2, 6)

    def forward(self, tokens):
        return self.norm(self.lstm(functional.one_hot(tokens, 4).float())[0][:, -1])


def clipping_sgd(parameters):
    parameters = list(parameters)

    def clip(*_):
        nn.utils.clip_grad_norm_(parameters, 0.1)
        nn.utils.clip_grad_value_(parameters, 0.02)

    optimizer = torch.optim.SGD(parameters, 0.1, momentum=0.9, foreach=True)
    optimizer.register_step_pre_hook(clip)
    return optimizer


def test_an_lstm_with_clipped_gradients():
    batches = torch.randint(0, 4, (10, 8, 3)), torch.randn(10, 8, 6)
    optimizers = clipping_sgd, clipping_sgd
    trains_as_torch_does(
        Recurrent(), optimizers, functional.mse_loss, batches, loop_device("reference")
    )


@pytest.mark.parametrize(
    "operation",
    [torch.diag, lambda x: functional.pad(x.T, (1, 2), "circular"), lambda x: x.repeat(2, 1, 2)],
)
def test_an_operation_and_its_gradient(operation):
    def step(x, _):
        y = operation(x)
        return x, (y, torch.autograd.grad(y.sin().sum(), x)[0])

    x = torch.randn(4, 5, requires_grad=True)
    for found, expected in zip(
        st.Loop(step, "reference").run(x, 1)[1], step(x, None)[1], strict=True
    ):
        close(found[0], expected)


def test_writing_in_place_and_indexing():
    def step(state):
        x, i = state["x"].clone(), state["i"]
        x[1, ::2] = x[0, 1::2].cumsum(0)
        x[:, i] += x.max(1, keepdim=True).values.floor()
        x[x > 3] = 0.5
        x.T[2].mul_(0.5)
        return {"i": (i + 1) % 6, "x": torch.cat(x.roll(1, 0).split(3, 1)[::-1], 1).clamp(min=-1)}

    expected = {"x": torch.randn(4, 6), "i": torch.tensor([5, 2])}
    found = st.loop(step, expected, 5, "reference")
    for _ in range(5):
        expected = step(expected)
    torch.testing.assert_close(found, expected)


def test_changes_between_runs_are_seen():
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loop = st.Loop(training_step(model, optimizer, functional.mse_loss), "reference")
    batches = torch.randn(4, 5, 3), torch.ones(4, 5, 1)
    loop.run((), inputs=batches)
    optimizer.param_groups[0]["lr"] = 0.0
    for parameter in model.parameters():
        parameter.data.zero_()
    assert loop.run(None, inputs=batches)[1].tolist() == [1.0] * 4


@pytest.mark.parametrize(
    ("loss", "names"),
    [
        (lambda y: y.lgamma().sum() + y.digamma().sum(), ["lgamma", "digamma"]),
        (lambda y: y.sum() * y.sum().item(), [".item()"]),
    ],
)
def test_what_is_unsupported_is_named_and_the_model_is_untouched(loss, names):
    model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))
    before = copy.deepcopy(model.state_dict())
    step = training_step(model, sgd(model.parameters()), lambda y, _: loss(y))
    with pytest.raises(sf.SurefootError) as caught:
        st.Loop(step, "reference").run((), inputs=(torch.randn(2, 3, 4), torch.ones(2, 3)))
    assert all(name in str(caught.value) for name in names)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_state_that_requires_a_gradient_still_does():
    def step(w):
        return w - 0.25 * torch.autograd.grad((w**2).sum(), w)[0]

    w = st.loop(step, torch.ones(2, requires_grad=True), 2, "reference")
    assert st.loop(step, w, 1, "reference").tolist() == [0.125] * 2


@pytest.mark.parametrize("zeroes", [True, False])
def test_gradients_may_not_accumulate(zeroes):
    w = torch.ones(2, requires_grad=True)

    def step(state):
        (w**2).sum().backward()
        w.data -= 0.25 * w.grad
        if zeroes:
            w.grad.zero_()
        return state

    if zeroes:
        st.loop(step, (), 3, "reference")
    else:
        with pytest.raises(sf.SurefootError, match="zero it before backward"):
            st.loop(step, (), 3, "reference")
    assert w.tolist() == [0.125 if zeroes else 1.0] * 2


def test_the_states_gradients_may_not_accumulate():
    def step(w):
        (w**2).sum().backward()
        w.data -= 0.25 * w.grad
        return w

    with pytest.raises(sf.SurefootError, match="zero it before backward"):
        st.loop(step, torch.ones(2, requires_grad=True), 3, "reference")


def test_an_optimisers_parameter_in_the_state_is_refused():
    parameter = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([parameter], 0.1)

    def step(w):
        optimizer.zero_grad()
        (w**2).sum().backward()
        optimizer.step()
        return w

    with pytest.raises(sf.SurefootError, match="an optimiser's parameter in the state"):
        st.loop(step, parameter, 3, "reference")


@pytest.mark.parametrize("every", [1, 100])
def test_a_scheduler_may_step_only_between_runs(every):
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, every)
    train = training_step(model, optimizer, functional.mse_loss)

    def step(state, batch):
        result = train(state, batch)
        scheduler.step()
        return result

    batches = torch.randn(2, 5, 3), torch.ones(2, 5, 1)
    with pytest.raises(sf.SurefootError, match="a scheduler's step"):
        st.Loop(step, "reference").run((), inputs=batches)
    assert (scheduler.last_epoch, optimizer.param_groups[0]["lr"]) == (0, 0.1)
    st.Loop(train, "reference").run((), inputs=batches)


def test_a_step_that_fetches_its_own_batch_is_refused():
    batches = iter(torch.arange(9.0))
    with pytest.raises(sf.SurefootError, match="different each time"):
        st.loop(lambda total: total + next(batches), torch.zeros(()), 3, "reference")


def test_a_step_may_fill_a_cache():
    ramp = functools.cache(lambda: torch.arange(3.0) * 2)
    assert st.loop(lambda x: x + ramp(), torch.zeros(3), 2, "reference").tolist() == [0, 4, 8]
