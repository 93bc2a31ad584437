"""`surefoot.torch.jit`."""

import pytest
import torch
from support.loop_devices import loop_device
from support.training import close
from torch import nn

import surefoot.torch as st

both_ways = pytest.mark.parametrize("name", ["reference", "cpu"])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@both_ways
def test_jit_writes_to_its_arguments_as_the_function_does(name):
    def decode(x, cache):
        cache[1:] = cache[:-1].clone()
        cache[0] = x
        return cache.sum()

    fast, cache = st.jit(decode, name), torch.zeros(3)
    assert [fast(torch.tensor(x), cache) for x in (1.0, 2.0, 4.0, 8.0)] == [1, 3, 7, 14]
    assert cache.tolist() == [8, 4, 2]


def test_jit_runs_a_module_and_follows_its_changes(device):
    model, x = nn.Sequential(nn.Linear(3, 2), nn.Dropout()).eval(), torch.randn(5, 3)
    fast = st.jit(model, device)
    close(fast(x), model(x))
    model[0].weight.data.mul_(2)
    close(fast(x), model(x))
    assert fast.report.device == device.name and not fast(x).requires_grad


@both_ways
def test_jit_takes_keywords_and_python_values(name):
    def function(x, *, axis, mode, scale=None):
        return {"y": getattr(x, mode)(axis) * (1 if scale is None else scale), "none": None}

    fast, x = st.jit(function, name), torch.randn(2, 3)
    for rows, options in [
        (x, {"axis": 0, "mode": "sum"}),
        (x, {"axis": 1, "mode": "sum"}),
        (x[:1], {"axis": 1, "mode": "mean", "scale": torch.tensor(2.0)}),
    ]:
        torch.testing.assert_close(fast(rows, **options), function(rows, **options))
    with pytest.warns(RuntimeWarning, match="no gradient flows"):
        fast(x.requires_grad_(), axis=0, mode="sum")


def test_jit_writes_to_nothing_of_a_model_in_evaluation():
    model = nn.BatchNorm1d(3).eval()
    loss = model(torch.randn(2, 3)).sum()
    st.jit(model, "reference")(torch.randn(2, 3))
    assert torch.autograd.grad(loss, model.bias)[0].tolist() == [2] * 3


def test_jit_sends_the_weights_once(monkeypatch):
    from surefoot._graph.resident import ResidentStep

    fast, sent, advance = (
        st.jit(nn.Linear(3, 2), loop_device("reference")),
        [],
        ResidentStep.advance,
    )
    monkeypatch.setattr(ResidentStep, "advance", lambda s, *a: sent.append(a[0]) or advance(s, *a))
    for _ in range(3):
        fast(torch.randn(5, 3))
    assert [state is None for state in sent] == [False, True, True]
