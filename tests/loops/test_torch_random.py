import numpy as np
import pytest
import torch
from scipy import stats
from support.training import close
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import surefoot as sf
import surefoot.torch as st

SHAPE = (7, 11)
CHANCES = torch.tensor([0.1, 0.6, 0.3])


def blank():
    return torch.empty(SHAPE[::-1]).T


CONTINUOUS = {
    "rand": (lambda: torch.rand(SHAPE), stats.uniform()),
    "rand_like": (lambda: torch.rand_like(blank()), stats.uniform()),
    "uniform_": (lambda: blank().uniform_(-2, 3), stats.uniform(-2, 5)),
    "randn": (lambda: torch.randn(SHAPE), stats.norm()),
    "randn_like": (lambda: torch.randn_like(blank()), stats.norm()),
    "out": (lambda: torch.randn(SHAPE, out=torch.empty(SHAPE)), stats.norm()),
    "normal_": (lambda: blank().normal_(1, 2), stats.norm(1, 2)),
    "normal": (lambda: torch.normal(torch.ones(SHAPE), torch.full((11,), 2.0)), stats.norm(1, 2)),
    "normal of numbers": (lambda: torch.normal(1.0, 2.0, SHAPE), stats.norm(1, 2)),
    "exponential_": (lambda: blank().exponential_(2), stats.expon(0, 0.5)),
    "log_normal_": (lambda: blank().log_normal_(0, 0.5), stats.lognorm(0.5)),
}
DISCRETE = {
    "bernoulli": (lambda: torch.bernoulli(torch.full(SHAPE, 0.2)), {0: 0.8, 1: 0.2}),
    "bernoulli_": (lambda: blank().bernoulli_(), {0: 0.5, 1: 0.5}),
    "bernoulli_ of a tensor": (lambda: blank().bernoulli_(CHANCES[1]), {0: 0.4, 1: 0.6}),
    "dropout": (lambda: functional.dropout(torch.ones(SHAPE), 0.75), {0: 0.75, 4: 0.25}),
    "native": (lambda: torch.native_dropout(torch.ones(SHAPE), 0.75, True)[0], {0: 0.75, 4: 0.25}),
    "randint": (lambda: torch.randint(-1, 2, SHAPE), dict.fromkeys([-1, 0, 1], 1 / 3)),
    "randint_like": (lambda: torch.randint_like(blank(), 2), {0: 0.5, 1: 0.5}),
    "multinomial": (lambda: torch.multinomial(CHANCES * 3, 77, True), {0: 0.1, 1: 0.6, 2: 0.3}),
}


def every_draw(state, _):
    return state, {name: draw() for name, (draw, _) in (CONTINUOUS | DISCRETE).items()}


def seeded(loop, steps, seed=0):
    torch.manual_seed(seed)
    return loop.run((), steps)[1]


@pytest.fixture(scope="module")
def on_the_cpu():
    return seeded(st.Loop(every_draw, "cpu"), 200)


def test_each_draw_has_torchs_shape_dtype_and_distribution(on_the_cpu):
    for name, eager in every_draw((), None)[1].items():
        assert (on_the_cpu[name].shape[1:], on_the_cpu[name].dtype) == (eager.shape, eager.dtype)
    for name, (_, distribution) in CONTINUOUS.items():
        assert stats.kstest(on_the_cpu[name].ravel(), distribution.cdf).pvalue > 1e-4, name
    for name, (_, chances) in DISCRETE.items():
        values, counts = np.unique(on_the_cpu[name], return_counts=True)
        assert values.tolist() == list(chances), name
        expected = counts.sum() * np.array(list(chances.values()))
        assert stats.chisquare(counts, expected).pvalue > 1e-4, name


def test_draws_are_unrelated_to_each_other_to_their_neighbours_and_to_the_last_step(on_the_cpu):
    series = [each.double().ravel() for each in on_the_cpu.values()]
    series += [series[0].roll(shift) for shift in (1, 2, 11, 77)]
    correlations = torch.corrcoef(torch.stack(series)) - torch.eye(len(series))
    assert correlations.abs().max() < 4.5 / len(series[0]) ** 0.5


def test_the_numbers_are_alike_on_every_device(on_the_cpu, device):
    for name, found in seeded(st.Loop(every_draw, device), 5).items():
        close(found.double(), on_the_cpu[name][:5].double(), 1e-5 if name in CONTINUOUS else 0)


def test_a_large_draw_is_alike_too():
    found, expected = (
        seeded(st.Loop(lambda s, _: (s, torch.rand(3, 25_001)), name), 2)
        for name in ("cpu", "reference")
    )
    assert torch.equal(found, expected)


def test_the_seed_decides_and_runs_go_on_from_one_another():
    loop = st.Loop(lambda state, _: (state, torch.rand(())), "cpu")
    whole = seeded(loop, 50)
    assert torch.equal(torch.cat([seeded(loop, 20), loop.run(None, 30)[1]]), whole)
    assert len({*whole.tolist(), *seeded(loop, 50, seed=1).tolist()}) == 100


def test_an_iterable_that_draws_too_does_not_make_devices_differ():
    def run(name):
        torch.manual_seed(0)
        loop = st.Loop(lambda total, x: (total + x * torch.rand(2), None), name)
        total, _ = loop.run(torch.zeros(2), inputs=(torch.rand(2) for _ in range(300)))
        return torch.cat([total, torch.rand(1)])

    close(run("cpu"), run("reference"), 1e-6)


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize("recomputed", [False, True])
def test_the_backward_pass_uses_the_forward_passes_mask(name, recomputed):
    dropout, w = nn.Dropout(), torch.ones(50, requires_grad=True)

    def step(state, _):
        y = checkpoint(dropout, w, use_reentrant=False) if recomputed else dropout(w)
        return state, (y, torch.autograd.grad(y.sum(), w)[0])

    y, gradient = seeded(st.Loop(step, name), 3)
    assert torch.equal(y, gradient) and not torch.equal(y[0], y[1])


def test_draws_without_replacement():
    def step(state, _):
        return state, (torch.randperm(3), torch.multinomial(CHANCES, 2))

    orders, pairs = seeded(st.Loop(step, "cpu"), 600)
    torch.testing.assert_close(seeded(st.Loop(step, "reference"), 9), (orders[:9], pairs[:9]))
    for drawn in (orders, pairs):
        kinds, counts = drawn.unique(dim=0, return_counts=True)
        first, second = CHANCES.double()[kinds[:, :2]].T
        chances = torch.ones(6).double() if drawn is orders else first * second / (1 - first)
        assert stats.chisquare(counts, 600 * chances / chances.sum()).pvalue > 1e-4


def test_torchs_distributions_work_with_their_checks_on():
    def step(state, _):
        normal = torch.distributions.Normal(torch.zeros(3), torch.ones(3) * 2)
        x, pick = normal.rsample(), torch.distributions.Categorical(CHANCES).sample()
        return state, torch.stack([x, normal.log_prob(x), x * pick])

    found = seeded(st.Loop(step, "reference"), 9)
    close(found, seeded(st.Loop(step, "cpu"), 9))
    close(found[:, 1], torch.tensor(stats.norm(0, 2).logpdf(found[:, 0])).float())


def test_seeding_inside_the_step_is_refused():
    with pytest.raises(sf.SurefootError, match="seeding torch"):
        st.loop(lambda x: torch.manual_seed(0) and x + torch.rand(2), torch.zeros(2), 3, "cpu")


def test_a_generator_of_the_users_own_is_used_on_the_cpu_and_named_elsewhere():
    generator = torch.Generator().manual_seed(5)

    def step(state, _):
        return state, torch.rand(2, generator=generator)

    with pytest.raises(sf.SurefootError, match=r"torch\.Generator"):
        st.Loop(step, "reference").run((), 3)
    expected = torch.rand(3, 2, generator=torch.Generator().manual_seed(5))
    assert torch.equal(st.Loop(step, "cpu").run((), 3)[1], expected)
