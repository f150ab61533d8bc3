"""The header of a policy in C, which is all the documentation that its user gets."""

import itertools
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rltrain.policy.export_checks import EPISODE_STEPS
from rltrain.policy.flat import FlatPolicy, Status
from rltrain.policy.models import action_change_of
from rltrain.specs.actions import ActionPart, bounds_of
from rltrain.specs.spaces import Space, leaf_name, space_tree
from rltrain.utils.budget import position_of
from rltrain.utils.trees import walk

MARK = "exported by rltrain"
"""A header's first line has this, which shows that an export may overwrite the file."""

_MEANINGS = {
    Status.OK: "The action is written.",
    Status.BAD_OBSERVATION: "A number is not finite, does not fit its type, or is no declared category.",
    Status.BAD_MASK: "A required mask is NULL, or a mask allows no value of some part of the action.",
    Status.BAD_MEMORY: "The memory is NULL, or holds a number that is not finite.",
    Status.NO_ACTION: "The network gives no finite result for these inputs.",
}


class Footprint(NamedTuple):
    """In bytes."""

    constants: int
    flash: int
    stack: int


def signature(name: str) -> str:
    return f"int {name}_act(const double *observation, const unsigned char *mask, float *memory, double *action)"


def header(name: str, saved: dict[str, Any], policy: FlatPolicy, footprint: Footprint, is_checked: bool) -> str:
    macro, sizes = name.upper(), policy.sizes
    overview = "\n".join(f" * {line}".rstrip() for line in _overview(name, saved, footprint, is_checked))
    arrays = "\n".join(f" * {line}".rstrip() for line in _arrays(saved, policy))
    numbers = [f"#define {macro}_{array.upper()}_SIZE {size}" for array, size in sizes.items()]
    numbers += [f"#define {macro}_FLASH_BYTES {footprint.flash}", f"#define {macro}_STACK_BYTES {footprint.stack}"]
    results = [f"#define {macro}_{status.name} {status.value} /* {text} */" for status, text in _MEANINGS.items()]
    lines = [
        f"/* {name}: a policy that was {MARK}.\n *\n{_harmless(overview)}\n */",
        f"#ifndef RLTRAIN_{name}_H\n#define RLTRAIN_{name}_H\n",
        *numbers,
        f"\n/* What {name}_act returns. Unless that is 0, it leaves `action` and `memory` as they were. */",
        *results,
        '\n#ifdef __cplusplus\nextern "C" {\n#endif\n',
        "/* Call it once for each step. Every number is in the env's own units. Below, an index into the flat array",
        f" * is followed by that number's place in the env's own observation or action.\n *\n{_harmless(arrays)}\n */",
        f"{signature(name)};",
        "\n#ifdef __cplusplus\n}\n#endif\n#endif\n",
    ]
    return "\n".join(lines)


def _harmless(comment: str) -> str:
    """Breaks up whatever would end a comment, begin another, or form a trigraph.

    Users' names come here through `repr`, which has escaped their line breaks and all else that is not printable.
    """
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", r"\\", comment)


def _overview(name: str, saved: dict[str, Any], footprint: Footprint, is_checked: bool) -> Iterator[str]:
    env = saved["env"]
    yield f"It is the greedy policy from {position_of(saved)}" + (f", for {env['id']!r}." if env["id"] else ".")
    if "agent" in saved:
        yield f"It acts for the team's agent {saved['agent']!r}, on that agent's observation alone."
    if is_checked:
        yield f"The export built it, and checked it against that policy in episodes of {EPISODE_STEPS} sampled observations."
    else:
        yield "The export found no C compiler, so it has NOT been built and checked against that policy."
    if env["wrappers"]:
        yield "These wrappers are not in the file. Apply them as in training:"
        yield from (f"  {wrapper!r}" for wrapper in env["wrappers"])
    yield ""
    yield from _wrapped(
        f"Build {name}.c as C99, without fast math, and link it with libm. It allocates nothing and has no global "
        "state, so any number of threads or plants may use it, each with its own memory."
    )
    yield ""
    yield f"Flash: at most {footprint.flash} bytes with -Os or -O2, of which {footprint.constants} are constants."
    yield f"Stack: at most {footprint.stack} bytes."
    yield from _wrapped(
        "These bounds are for GCC and Clang, and leave out libm and any software floating point. Options for wide "
        "vectors, such as -march=native, unroll loops further, and may exceed them."
    )


def _arrays(saved: dict[str, Any], policy: FlatPolicy) -> Iterator[str]:
    spec, sizes = policy.spec, policy.sizes
    frames = f" Give one frame: the memory keeps the stack of {policy.frames}." if policy.frames > 1 else ""
    yield from _wrapped(f"observation[{sizes['observation']}]: raw values, in row-major order.{frames}")
    yield from _elements(spec.observation_space, "observation", spec.observation_names)
    yield ""
    if sizes["mask"]:
        optional = " It is optional: NULL allows them all." * policy.mask_is_optional
        yield f"mask[{sizes['mask']}]: nonzero allows a value, and 0 forbids it.{optional}"
        yield from _flags(spec.action_space)
    else:
        yield "mask: unused, since no action is discrete. Pass NULL."
    yield ""
    if sizes["memory"]:
        yield from _wrapped(
            f"memory[{sizes['memory']}]: {4 * sizes['memory']} bytes, which each call updates. "
            "Set them all to zero to start an episode, and leave them alone during one."
        )
    else:
        yield "memory: unused, since the policy has no state. Pass NULL."
    yield ""
    yield f"action[{sizes['action']}]: the result, in row-major order."
    yield from _elements(spec.action_space, "action", spec.action_names)
    if limit := action_change_of(saved):
        each = " for each in turn, where None is no limit" if isinstance(limit, list) else ""
        yield from _wrapped(
            f"From one call to the next, a continuous action changes by at most {limit!r}{each}. "
            "An episode's first action is free."
        )


def _elements(space: Space, root: str, names: Sequence[str]) -> Iterator[str]:
    """A line for each element, or for each run of elements that have the same bounds and no name."""
    start = 0
    for path, leaf in walk(space_tree(space)):
        kind = "integer" if leaf.dtype.kind != "f" else leaf.dtype.name
        indices = [f"[{', '.join(map(str, index))}]" if index else "" for index in np.ndindex(leaf.shape)]
        own = [f"{name!r}, " for name in names[start : start + len(indices)]] or [""] * len(indices)
        # The product turns booleans into numbers.
        facts = list(zip(own, *(np.ravel(bound) * 1 for bound in bounds_of(leaf)), strict=True))
        for (column, low, high), run in itertools.groupby(range(len(facts)), facts.__getitem__):
            positions = list(run)
            first, last = positions[0], positions[-1]
            where = leaf_name(path, root) + indices[first] + (f" to {indices[last]}" if last > first else "")
            yield f"  {_span(start + first, start + last)} {where}: {column}{kind}, from {low!s} to {high!s}"
        start += len(indices)


def _flags(space: Space) -> Iterator[str]:
    start = position = 0
    for _, leaf in walk(space_tree(space)):
        part = ActionPart(leaf)
        for offset, (count, low) in enumerate(zip(part.discrete_sizes, map(int, part.low.flat), strict=False)):
            values = f"the values {low} to {low + count - 1} of action[{position + offset}]"
            yield f"  {_span(start, start + count - 1)} {values}"
            start += count
        position += part.size


def _span(first: int, last: int) -> str:
    return (f"[{first}] to [{last}]" if last > first else f"[{first}]").ljust(14)


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, 110)
