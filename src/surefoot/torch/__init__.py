"""PyTorch steps and functions on any GPU, with their modules, autograd and optimisers.

For a GPU torch only traces the step, so a CPU build of it will do. Tensors that the step reaches
through a module or an optimiser join the state, and are updated when a run ends.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

from surefoot import _errors
from surefoot._util import failures as _failures
from surefoot._util import install_advice

try:
    import torch
except ImportError as error:
    raise install_advice.import_error("surefoot.torch", "torch", error) from error

from surefoot._loop import jit as _jit
from surefoot._loop import loop as _loop
from surefoot._loop import parallel as _parallel
from surefoot.torch._adam import Adam
from surefoot.torch._checked import checked
from surefoot.torch._frontend import TorchFrontend as _TorchFrontend
from surefoot.torch._graphs import knn_graph, radius_graph
from surefoot.torch._knn import knn
from surefoot.torch._matmul import matmul

__all__ = [
    "Adam",
    "DataParallel",
    "Loop",
    "checked",
    "jit",
    "knn",
    "knn_graph",
    "loop",
    "matmul",
    "radius_graph",
]


class Loop(_loop.Loop):
    """`surefoot.Loop` for a PyTorch step. The state may also hold modules and optimisers."""

    _frontend = _TorchFrontend()

    def _run(self, state: Any, feed: Any) -> Any:
        if not torch.is_inference_mode_enabled():
            return super()._run(state, feed)
        with torch.inference_mode(False), torch.no_grad():  # so that writes are counted
            return super()._run(state, feed)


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

        def gradient(state: Any, batch: Any) -> tuple[Any, Any]:
            if isinstance(state, torch.nn.Module) and {*state.modules()}.isdisjoint(
                module.modules()
            ):
                raise _errors.BadValueError(
                    "run was given another module than from_module was; make a trainer, and an "
                    "optimiser, for each"
                )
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


class _Jitted(_jit.Jitted):
    _loop = Loop

    def _call(self, args: Any, kwargs: Any) -> Any:
        with torch.no_grad():
            return super()._call(args, kwargs)

    def _version(self, argument: Any) -> int:
        return int(argument._version)

    def _write(self, argument: Any, values: Any) -> None:
        torch.as_tensor(argument).detach().copy_(values)

    def _is_traced(self, leaf: Any) -> bool:
        if getattr(leaf, "requires_grad", False) is True and torch.is_grad_enabled():
            _failures.warn("no gradient flows through surefoot.torch.jit; detach the argument")
        return super()._is_traced(leaf)


def jit(module_or_function: Callable[..., Any], device: str | Sequence[str] = "auto") -> Any:
    """The module or function, run on a device as under `torch.no_grad()`.

    It is traced for each new set of shapes and of arguments that are not tensors, and again when
    something that it refers to has changed. Weights stay on the device until they change. The
    result's `report` says where the last call ran.
    """
    return _Jitted(module_or_function, device)


loop = _loop.loop_function(Loop, __name__)
