"""The updates of torch's optimisers, in a form that can be traced.

torch's own read their count as a Python number, and build the learning rate into each operation.
These take both as tensors. They work on the optimiser's own state, so its `state_dict` and its
next step in torch are as they would have been.
"""

import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from surefoot._graph.builder import UnsupportedError

_Dict = dict[str, Any]
_Update = Callable[[Tensor, Tensor, _Dict, _Dict, Any], None]


def _decayed(grad: Tensor, parameter: Tensor, group: _Dict) -> Tensor:
    return grad.add(parameter, alpha=group["weight_decay"]) if group["weight_decay"] else grad


def _sgd(parameter: Tensor, grad: Tensor, state: _Dict, group: _Dict, rate: Any) -> None:
    grad = _decayed(grad, parameter, group)
    if momentum := group["momentum"]:
        speed = state["momentum_buffer"].mul_(momentum).add_(grad, alpha=1 - group["dampening"])
        grad = grad.add(speed, alpha=momentum) if group["nesterov"] else speed
    parameter.addcmul_(grad, rate, value=-1)


def adam(parameter: Tensor, grad: Tensor, state: _Dict, group: _Dict, rate: Any) -> None:
    first, second = group["betas"]
    if not group.get("decoupled_weight_decay"):
        grad = _decayed(grad, parameter, group)
    elif group["weight_decay"]:
        parameter.mul_(1 - rate * group["weight_decay"])
    count = state["step"].add_(1).to(parameter.dtype)
    mean = state["exp_avg"].lerp_(grad, 1 - first)
    square = state["exp_avg_sq"].mul_(second).addcmul_(grad, grad, value=1 - second)
    if group.get("amsgrad"):
        square = state["max_exp_avg_sq"].copy_(torch.maximum(state["max_exp_avg_sq"], square))
    denominator = (square / _bias_correction(second, count)).sqrt_().add_(group["eps"])
    parameter.addcmul_(mean / denominator, rate / _bias_correction(first, count), value=-1)


def _adamw(parameter: Tensor, grad: Tensor, state: _Dict, group: _Dict, rate: Any) -> None:
    adam(parameter, grad, state, {**group, "decoupled_weight_decay": True}, rate)


def _bias_correction(beta: float, count: Tensor) -> Tensor:
    """1 - beta^count, without the cancellation that costs float32 three digits at 0.999."""
    return -torch.expm1(count * math.log(beta)) if beta else torch.ones_like(count)


def _rmsprop(parameter: Tensor, grad: Tensor, state: _Dict, group: _Dict, rate: Any) -> None:
    grad, alpha = _decayed(grad, parameter, group), group["alpha"]
    state["step"].add_(1)
    square = state["square_avg"].mul_(alpha).addcmul_(grad, grad, value=1 - alpha)
    if group["centered"]:
        mean = state["grad_avg"].lerp_(grad, 1 - alpha)
        square = square.addcmul(mean, mean, value=-1)
    change = grad / square.sqrt().add_(group["eps"])
    if group["momentum"] > 0:
        change = state["momentum_buffer"].mul_(group["momentum"]).add_(change)
    parameter.addcmul_(change, rate, value=-1)


def _adagrad(parameter: Tensor, grad: Tensor, state: _Dict, group: _Dict, rate: Any) -> None:
    grad, count = _decayed(grad, parameter, group), state["step"].add_(1)
    if group["lr_decay"]:
        rate = rate / (1 + (count.to(parameter.dtype) - 1) * group["lr_decay"])
    total = state["sum"].addcmul_(grad, grad)
    parameter.addcmul_(grad / total.sqrt().add_(group["eps"]), rate, value=-1)


def _adadelta(parameter: Tensor, grad: Tensor, state: _Dict, group: _Dict, rate: Any) -> None:
    grad, rho, eps = _decayed(grad, parameter, group), group["rho"], group["eps"]
    state["step"].add_(1)
    square = state["square_avg"].mul_(rho).addcmul_(grad, grad, value=1 - rho)
    change = state["acc_delta"].add(eps).sqrt_().div_(square.add(eps).sqrt_()).mul_(grad)
    state["acc_delta"].mul_(rho).addcmul_(change, change, value=1 - rho)
    parameter.addcmul_(change, rate, value=-1)


# AdamW is first, as it is a subclass of Adam.
_UPDATES: dict[type, _Update] = {
    torch.optim.AdamW: _adamw,
    torch.optim.Adam: adam,
    torch.optim.SGD: _sgd,
    torch.optim.RMSprop: _rmsprop,
    torch.optim.Adagrad: _adagrad,
    torch.optim.Adadelta: _adadelta,
}


def substitute_update(
    optimizer: torch.optim.Optimizer, as_tensor: Callable[[float, torch.dtype], Tensor]
) -> None:
    """Until `restore_update`, a stock optimiser's `step` applies the update above.

    Its `step` has `_init_group` list each group's tensors, and then updates those. The substitute
    updates them itself and lists none, so closures, hooks and subclasses go on working.
    """
    update = next((f for kind, f in _UPDATES.items() if isinstance(optimizer, kind)), None)
    if update is None:
        if type(optimizer).__module__.startswith("torch."):
            raise UnsupportedError(
                f"torch.optim.{type(optimizer).__name__} cannot be traced; use one of "
                + ", ".join(sorted(kind.__name__ for kind in _UPDATES))
            )
        return
    restore_update(optimizer)
    list_group = optimizer._init_group  # type: ignore[attr-defined]

    def update_group(group: _Dict, *lists: Any, **named: Any) -> Any:
        if not sys._getframe(1).f_globals["__name__"].startswith("torch.optim."):
            return list_group(group, *lists, **named)  # for a subclass's own update
        parameters = [p for p in group["params"] if p.grad is not None]
        with _disable_current_modes():  # type: ignore[no-untyped-call, unused-ignore]
            _make_state(optimizer, list_group, group, parameters)
        for p in parameters:
            rate = group["lr"] if torch.is_tensor(group["lr"]) else as_tensor(group["lr"], p.dtype)
            grad = -p.grad if group.get("maximize") else p.grad
            update(p, grad, optimizer.state.get(p, {}), group, rate)
        # That no gradient is complex, and for Adagrad that none is sparse.
        return (False, False) if update is _adagrad else False

    vars(optimizer)["_init_group"] = update_group


def restore_update(optimizer: torch.optim.Optimizer) -> None:
    vars(optimizer).pop("_init_group", None)


def _make_state(
    optimizer: torch.optim.Optimizer, list_group: Any, group: _Dict, parameters: list[Tensor]
) -> None:
    """Outside the trace, where it would start afresh at every step."""
    if not isinstance(optimizer, torch.optim.SGD):
        names = list(inspect.signature(list_group).parameters)[1:]
        new = {p for p in parameters if not optimizer.state.get(p)}
        listed = {**group, "params": [p for p in parameters if p in new]}
        list_group(listed, *(group.get(name, []) for name in names))
        for p in parameters:
            # In torch 2.2, RMSprop and Adadelta count in Python, and as they list a parameter.
            if isinstance(count := optimizer.state[p].get("step"), int):
                optimizer.state[p]["step"] = torch.tensor(0.0 if p in new else float(count))
    elif group["momentum"]:
        # SGD's first step copies the gradient. From a buffer of zeros, every step is the same.
        for p in parameters:
            if optimizer.state.get(p, {}).get("momentum_buffer") is None:
                if group["dampening"]:
                    raise UnsupportedError(
                        "with dampening, SGD's first step differs: take it before the loop"
                    )
                optimizer.state[p]["momentum_buffer"] = torch.zeros_like(p)
