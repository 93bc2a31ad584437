"""surefoot's calls, made from within a function that `torch.compile` traces."""

import numpy as np
import pytest
import torch

import surefoot as sf
import surefoot.torch


def data_parallel(x):
    trainer = sf.DataParallel(lambda w, rows: (rows.mean(0), None), np.add, "cpu")
    return trainer.run(np.zeros(3, "f"), [x.numpy()])[0]


def watch(x):
    with sf.watch(print):
        return x


CALLS = {
    "knn": lambda x: sf.knn(x, x[:5], 3, device="cpu").distances,
    "Index": lambda x: sf.Index(x, device="cpu").search(x[:5], 3).ids,
    "loop": lambda x: sf.loop(np.tanh, x.numpy(), 3, "cpu"),
    "matmul": lambda x: sf.matmul(x, x.T),
    "torch.matmul": lambda x: surefoot.torch.matmul(x, x.T),
    "check_product": lambda x: len(sf.check_product(x, x.T, x @ x.T + 1)),
    "DataParallel": data_parallel,
    "watch": watch,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_compiled_caller_gets_the_same_answer(name):
    def function(x):
        return torch.as_tensor(CALLS[name](x * 2)) + 1

    torch._dynamo.reset()
    compiled = torch.compile(function, backend="eager")
    for seed in range(2):
        x = torch.randn(20, 3, generator=torch.Generator().manual_seed(seed))
        assert torch.equal(compiled(x), function(x))
