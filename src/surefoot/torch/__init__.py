"""Loops whose step is a PyTorch function. Modules, autograd and SGD work inside it as they are.

torch only traces the step, so any build of it will do, from 2.2.2 on. Tensors that the step
reaches through a module or an optimiser join the state, and are updated when a run ends.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

from surefoot._util import install_advice

try:
    import torch
except ImportError as error:
    raise install_advice.import_error("surefoot.torch", "torch", error) from error

from surefoot._loop import loop as _loop
from surefoot._loop import parallel as _parallel
from surefoot.torch._adam import Adam
from surefoot.torch._checked import checked
from surefoot.torch._frontend import TorchFrontend as _TorchFrontend
from surefoot.torch._matmul import matmul

__all__ = ["Adam", "DataParallel", "Loop", "checked", "loop", "matmul"]


class Loop(_loop.Loop):
    """`surefoot.Loop` for a PyTorch step. The state may also hold modules and optimisers."""

    _frontend = _TorchFrontend()


class DataParallel(_parallel.DataParallel):
    """`surefoot.DataParallel` for PyTorch functions."""

    _frontend = _TorchFrontend()

    @classmethod
    def from_module(
        cls,
        module: torch.nn.Module,
        loss: Callable[[Any, Any], torch.Tensor],
        optimizer: torch.optim.Optimizer,
        device: str | Sequence[str] = "all",
        *,
        check_finite: bool = True,
        progress: bool = True,
    ) -> Self:
        """Train the module in place: `run(module, batches)` returns it, and each step's loss.

        A batch is (inputs, targets), and `loss(module(inputs), targets)` is any scalar.
        """
        owned = [p for group in optimizer.param_groups for p in group["params"]]

        def gradient(_: Any, batch: Any) -> tuple[Any, Any]:
            *inputs, targets = batch
            value = loss(module(*inputs), targets)
            wanted = [n for n, parameter in enumerate(owned) if parameter.requires_grad]
            grads = torch.autograd.grad(value, [owned[n] for n in wanted], allow_unused=True)
            return dict(zip(wanted, grads, strict=True)), value

        def update(state: Any, grads: Any) -> Any:
            optimizer.zero_grad()
            for n, grad in grads.items():
                owned[n].grad = grad
            optimizer.step()
            optimizer.zero_grad()
            return state

        return cls(gradient, update, device, check_finite=check_finite, progress=progress)


loop = _loop.loop_function(Loop, __name__)
