"""An Adam that keeps its count in a tensor."""

from collections.abc import Callable
from typing import Any

import torch

from surefoot._errors import BadValueError
from surefoot.torch._optimizers import adam


class Adam(torch.optim.Optimizer):
    """The update of `torch.optim.Adam`, which a loop also takes as it is.

    With `decoupled_weight_decay` it is that of `torch.optim.AdamW`.
    """

    def __init__(
        self,
        params: Any,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        decoupled_weight_decay: bool = False,
    ) -> None:
        for name, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
            if not value >= 0:
                raise BadValueError(f"{name} must be at least 0, not {value}")
        if not all(0 <= beta < 1 for beta in betas):
            raise BadValueError(f"betas must be at least 0 and below 1, not {betas}")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "decoupled_weight_decay": decoupled_weight_decay})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """The state is made now: what a traced step makes would start afresh at every step."""
        super().add_param_group(param_group)
        for parameter in self.param_groups[-1]["params"]:
            self.state[parameter] = {
                "step": torch.zeros((), dtype=torch.float32, device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():  # type: ignore[no-untyped-call, unused-ignore]
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        adam(parameter, parameter.grad, self.state[parameter], group, group["lr"])
        return loss
