"""Compiles a function of tensors, and compares its results with torch's."""

import torch

from rltrain.backends.native import program
from rltrain.backends.tracing import trace


def compiled(function, *inputs):
    """The program and its outputs. It is traced on other values than it then runs on."""
    with torch.enable_grad():
        blanks = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).zero_() for x in inputs]
        outputs = [torch.empty_like(result) for result in function(*blanks)]
        recorded = trace(lambda: list(zip(outputs, [result.detach() for result in function(*blanks)], strict=True)))
        run = program.compile_trace("the test", recorded, {})
    for blank, given in zip(blanks, inputs, strict=True):
        blank.copy_(given)
    return run, outputs


def check(function, *inputs, rtol=1e-5, atol=1e-5):
    run, outputs = compiled(function, *inputs)
    # Twice, since the second call finds what the first left in the arena.
    run(), run()
    for number, (output, expected) in enumerate(zip(outputs, function(*inputs), strict=True)):
        torch.testing.assert_close(
            output, expected, rtol=rtol, atol=atol, equal_nan=True, msg=lambda text, n=number: f"Output {n}: {text}"
        )


def with_gradients(function):
    def both(*inputs):
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        results = function(*leaves)
        loss = sum((result * result).sum() for result in results)
        return [*results, *torch.autograd.grad(loss, [x for x in leaves if x.requires_grad], materialize_grads=True)]

    return both
