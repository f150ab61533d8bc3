"""The C++ for each of torch's elementwise operations and reductions. `elements.h` has the functions that these call."""

import math
from collections.abc import Callable

import torch

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "long long",
    torch.int32: "int",
    torch.int16: "short",
    torch.int8: "signed char",
    torch.uint8: "unsigned char",
    torch.bool: "bool",
}

COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPERATORS = {"mul": "*", "div": "/", "bitwise_and": "&", "bitwise_or": "|"}


def _clamp(x: str, min: str | None = None, max: str | None = None) -> str:
    raised = f"larger({x}, {min})" if min else x
    return f"smaller({raised}, {max})" if max else raised


def _lerp(a: str, b: str, weight: str) -> str:
    """From the nearer end, so that both ends are exact."""
    is_small = f"({weight} < 0.5f) & ({weight} > -0.5f)"
    return f"pick({is_small}, {a}, {b}) + pick({is_small}, {weight}, {weight} - 1) * ({b} - {a})"


def call(name: str) -> Callable[..., str]:
    return lambda *operands: f"{name}({', '.join(operands)})"


def _infix(sign: str) -> Callable[..., str]:
    return lambda a, b: f"{a} {sign} {b}"


# Each takes the operation's arguments, with every tensor and number as an expression of one type. NaN must spread
# as it does in torch, since that is how a run finds that it has diverged.
ELEMENTWISE: dict[str, Callable[..., str]] = {
    **{name: _infix(sign) for name, sign in (COMPARISONS | _OPERATORS).items()},
    **{name: call(f"{name}_of") for name in ("exp", "expm1", "log", "log1p", "tanh", "sqrt", "floor")},
    "maximum": call("larger"),
    "minimum": call("smaller"),
    "bitwise_not": call("flipped"),
    "clamp": _clamp,
    "clamp_min": call("larger"),
    "clamp_max": call("smaller"),
    "fill": lambda x, value: value,
    "clone": lambda x, memory_format=None: x,
    "_to_copy": lambda x, **_: x,
    "add": lambda a, b, alpha="1": f"{a} + {alpha} * {b}",
    "sub": lambda a, b, alpha="1": f"{a} - {alpha} * {b}",
    "rsub": lambda a, b, alpha="1": f"{b} - {alpha} * {a}",
    "addcmul": lambda x, a, b, value="1": f"{x} + {value} * {a} * {b}",
    "lerp": _lerp,
    "neg": lambda x: f"-{x}",
    "abs": lambda x: f"pick({x} <= 0, 0 - {x}, {x})",
    **dict.fromkeys(("sign", "sgn"), lambda x: f"({x} > 0) - ({x} < 0)"),
    "isnan": lambda x: f"{x} != {x}",
    "logical_and": lambda a, b: f"({a} != 0) & ({b} != 0)",
    "logical_or": lambda a, b: f"({a} != 0) | ({b} != 0)",
    "logical_not": lambda x: f"!{x}",
    "reciprocal": lambda x: f"1 / {x}",
    "rsqrt": lambda x: f"1 / sqrt_of({x})",
    "where": lambda condition, a, b: f"pick({condition}, {a}, {b})",
    "masked_fill": lambda x, mask, value: f"pick({mask}, {value}, {x})",
    "hardshrink": lambda x, lambd="0.5f": f"pick(({x} <= {lambd}) & ({x} >= -{lambd}), 0, {x})",
    "relu": lambda x: f"pick({x} < 0, 0, {x})",
    "sigmoid": lambda x: f"1 / (1 + exp_of(-{x}))",
    "threshold_backward": lambda gradient, x, threshold: f"pick({x} <= {threshold}, 0, {gradient})",
    "tanh_backward": lambda gradient, y: f"{gradient} * (1 - {y} * {y})",
    "sigmoid_backward": lambda gradient, y: f"{gradient} * (1 - {y}) * {y}",
}

CHOICES = ELEMENTWISE["where"], ELEMENTWISE["masked_fill"]
"""These take booleans as they are."""

# The formula, and what it starts from.
REDUCTIONS: dict[str, tuple[str, float]] = {
    "sum": ("{total} + {0}", 0),
    "amax": ("larger({total}, {0})", -math.inf),
    "amin": ("smaller({total}, {0})", math.inf),
    "any": ("{total} | ({0} != 0)", 0),
    "all": ("{total} & ({0} != 0)", 1),
}


def literal(number: float, dtype: torch.dtype) -> str:
    if not isinstance(number, float):
        # The most negative integer has no literal.
        text = f"{int(number)}LL" if number >= 0 else f"{int(number) + 1}LL - 1"
    elif math.isinf(number) and not dtype.is_floating_point:
        limits = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        return literal(limits[number > 0], dtype)
    else:
        text = repr(number).replace("inf", "__builtin_inf()").replace("nan", '__builtin_nan("")')
    return cast(text, dtype)


def converted(expression: str, source: torch.dtype, dtype: torch.dtype) -> str:
    if source is torch.bool and dtype.is_floating_point:
        # GCC does not always vectorise the cast.
        return f"pick({expression}, {literal(1, dtype)}, {literal(0, dtype)})"
    if not source.is_floating_point or dtype.is_floating_point or dtype is torch.bool:
        return cast(expression, dtype)
    # C++ leaves NaN and numbers out of range undefined. torch's results depend on the processor, so ask it.
    results = torch.tensor([math.nan, -math.inf, math.inf], dtype=source).to(dtype).tolist()
    return f"truncated({expression}, {', '.join(literal(number, dtype) for number in results)})"


def cast(expression: str, dtype: torch.dtype) -> str:
    return f"(({C_TYPES[dtype]})({expression}))"
