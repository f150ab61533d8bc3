"""The compiler's formulas and constants in C99, which has no overloads and no templates."""

import re
import textwrap
from dataclasses import replace

import torch
from torch import Tensor

from rltrain.backends.native.formulas import C_TYPES, cast
from rltrain.backends.native.operations import Statement

PRELUDE = """\
#include <float.h>
#include <math.h>
#include <stdbool.h>

#if FLT_MANT_DIG != 24 || DBL_MANT_DIG < 53
#error "This file needs a float of 32 bits and a double of 64."
#endif
#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "Build this file without fast math, which would remove its checks for NaN."
#endif

/* Loops stay in functions of their own, which keeps the code and the stack small. */
#ifdef __GNUC__
#define LOOPS static __attribute__((noinline)) void
#else
#define LOOPS static void
#endif

#define pick(condition, a, b) ((condition) ? (a) : (b))"""

_CHECKED = """\
static long long checked(long long index, long long size, bool *failed) {
    const bool is_outside = index < 0 || index >= size;
    *failed = *failed || is_outside;
    return is_outside ? 0 : index;
}"""


def in_c(statement: Statement) -> Statement:
    """A formula calls its functions on the type of its result."""
    dtype, formula, reads = statement.target.dtype, statement.formula, statement.reads
    for position, source in enumerate(reads):
        formula = formula.replace(cast(f"{{{position}}}", source.dtype), f"{{{position}}}")
    if dtype.is_floating_point:
        formula = re.sub(r"(\w+)_of\(", r"\1f(" if dtype is torch.float32 else r"\1(", formula)
        # Among floats, `&` only joins two comparisons, and Clang would warn of it.
        formula = formula.replace(") & (", ") && (")
    elif formula == "{0} != {1}" and reads[0] == reads[1] and not reads[0].dtype.is_floating_point:
        # This is how argmax looks for NaN, and on integers it would draw a warning.
        formula = "false"
    else:
        formula = formula.replace("floor_of(", "(").replace("{total} +", "(unsigned long long){total} +")
    formula = formula.replace("flipped(", "!(" if dtype is torch.bool else "~(")
    formula = re.sub(r"\b(larger|smaller|truncated)\(", rf"\1_{type_name(dtype)}(", formula)
    return replace(statement, formula=_with_macros(formula), initial=_with_macros(statement.initial))


def helpers_of(code: str) -> list[str]:
    """The functions that `code` calls and libm lacks. An unused one would draw a warning."""
    helpers = {"checked": _CHECKED}
    for dtype, kind in C_TYPES.items():
        is_nan = " || a != a" if dtype.is_floating_point else ""
        for name, sign in ((f"larger_{type_name(dtype)}", ">"), (f"smaller_{type_name(dtype)}", "<")):
            helpers[name] = f"static {kind} {name}({kind} a, {kind} b) {{ return a {sign} b{is_nan} ? a : b; }}"
        name, limit = f"truncated_{type_name(dtype)}", f"0x1p{8 * dtype.itemsize - 1}"
        helpers[name] = (
            f"static {kind} {name}(double x, {kind} if_nan, {kind} if_below, {kind} if_above) {{\n"
            f"    return x >= -{limit} && x < {limit} ? ({kind})x : x < 0 ? if_below : x > 0 ? if_above : if_nan;\n}}"
        )
    return [helper for name, helper in helpers.items() if f"{name}(" in code]


def constant_array(name: str, values: Tensor) -> str:
    """Floats are written with the fewest digits that give back the same bits."""
    if values.is_floating_point():
        special, suffix = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}, "f" * (values.dtype is torch.float32)
        texts = [special.get(text, text + suffix) for text in values.numpy().astype(str).tolist()]
    else:
        # The most negative integer has no literal.
        texts = [f"{number + 1}-1" if number == -(2**63) else str(number) for number in values.long().tolist()]
    rows = "\n".join(", ".join(texts[start : start + 7]) + "," for start in range(0, len(texts), 7))
    return f"static const {C_TYPES[values.dtype]} {name}[{len(texts)}] = {{\n{textwrap.indent(rows, '    ')}\n}};"


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _with_macros(expression: str) -> str:
    return expression.replace("__builtin_inf()", "INFINITY").replace('__builtin_nan("")', "NAN")
