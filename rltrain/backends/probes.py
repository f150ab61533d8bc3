"""The intermediate values that are compared with eager, because a function's outputs can hide an error in them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Probe(TorchFunctionMode):
    """In learning it shows each gradient, since Adam's step is the same for a gradient of any scale. These are taken
    from autograd, so any optimizer will do. Elsewhere it shows scores, since wrong ones often have the right argmax.
    """

    def __init__(self, visit: Callable[[Tensor], Tensor], is_learning: bool) -> None:
        """`visit` is shown each value in turn, and returns the one that the function is to go on with."""
        self._visit, self._is_learning = visit, is_learning

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._is_learning and func in (Tensor.argmax, torch.argmax) and args:
            self._show(args[0])
        result = func(*args, **kwargs or {})
        if self._is_learning and func is torch.autograd.grad and isinstance(result, tuple):
            return tuple(None if gradient is None else self._show(gradient) for gradient in result)
        if self._is_learning and func in (Tensor.backward, torch.autograd.backward):
            for leaf in _leaves_of([args[0]] if isinstance(args[0], Tensor) else args[0]):
                if leaf.grad is not None:
                    leaf.grad = self._show(leaf.grad)
        return result

    def _show(self, value: Tensor) -> Tensor:
        # Under `torch.func.grad` or `vmap`, a tensor is a wrapper that is valid only inside the transform.
        plain = torch.func.debug_unwrap(value)
        replacement = self._visit(plain)
        return replacement if plain is value and not value.requires_grad else value


def _leaves_of(losses: list[Tensor]) -> list[Tensor]:
    nodes: list[Any] = [loss.grad_fn for loss in losses if loss.grad_fn]
    seen = set(nodes)
    for node in nodes:
        for following, _ in node.next_functions:
            if following and following not in seen:
                seen.add(following)
                nodes.append(following)
    return [node.variable for node in nodes if hasattr(node, "variable")]
