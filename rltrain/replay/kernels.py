"""The replay's hot loops, and the LLVM operations that they use. They share a file, since Numba's cache watches one.

A transition's index is `count * num_envs + env`, and its slot in the ring is that modulo the ring's size.

The priority tree is 16 wide and lies in one array, root first; `levels[d]` is where depth d begins. Each
parent is recomputed from its children in float64, so sums cannot drift. A leaf of 0 is never drawn.

The kernels use plain loops alone, since each array expression adds tenths of a second to a cold start.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rltrain.utils.trees import Array

WIDTH = 16

_NODE = ir.VectorType(ir.DoubleType(), WIDTH)
_ZEROS = ir.Constant(_NODE, [0.0] * WIDTH)
STEP = np.dtype([("index", np.int64), ("reward", np.float32), ("next_frame", np.int32), ("flags", np.uint8)])
"""A ring row's scalars, side by side so that one cache line serves a whole step."""

TERMINATED, EPISODE_END, SEAT_CHANGES = 1, 2, 4

F = TypeVar("F", bound=Callable[..., Any])


# LLVM operations that Numba has no name for. Each takes offsets into contiguous arrays. Those on a tree node load its
# 16 children as one vector, and add in a fixed order on every processor.
def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, kind: Any = None) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), kind.as_pointer() if kind else cgutils.voidptr_t)


def _children(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.load(_address(context, builder, signature.args[0], arguments[0], arguments[1], _NODE), align=8)


def _shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    """Lane `WIDTH` is a zero."""
    return builder.shuffle_vector(vector, _ZEROS, ir.Constant(ir.VectorType(cgutils.int32_t, WIDTH), lanes))


def _fold(builder: Any, vector: Any, combine: Any) -> Any:
    for distance in (8, 4, 2, 1):
        vector = combine(vector, _shuffle(builder, vector, [lane ^ distance for lane in range(WIDTH)]))
    return builder.extract_element(vector, cgutils.int32_t(0))


def _node_sum(_typing: Any, array: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _fold(builder, _children(context, builder, signature, arguments), builder.fadd)

    return types.float64(array, types.intp), generate


def _node_minimum(_typing: Any, array: Any, offset: Any) -> Any:
    """The smallest child above 0, or infinity."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        children = _children(context, builder, signature, arguments)
        infinity = ir.Constant(_NODE, [float("inf")] * WIDTH)
        children = builder.select(builder.fcmp_ordered(">", children, _ZEROS), children, infinity)
        return _fold(builder, children, lambda a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))

    return types.float64(array, types.intp), generate


def _node_search(_typing: Any, array: Any, offset: Any, target: Any) -> Any:
    """The last child above 0 whose predecessors sum to at most `target`, and that sum."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def shifted(vector: Any, by: int) -> Any:
            return _shuffle(builder, vector, [lane - by if lane >= by else WIDTH for lane in range(WIDTH)])

        children = _children(context, builder, signature, arguments)
        before = shifted(children, 1)
        for distance in (1, 2, 4, 8):
            before = builder.fadd(before, shifted(before, distance))
        targets = _shuffle(builder, builder.insert_element(_ZEROS, arguments[2], cgutils.int32_t(0)), [0] * WIDTH)
        reached = builder.and_(builder.fcmp_ordered("<=", before, targets), builder.fcmp_ordered(">", children, _ZEROS))
        bits = builder.zext(builder.bitcast(reached, ir.IntType(WIDTH)), ir.IntType(64))
        child = builder.sub(ir.IntType(64)(63), builder.ctlz(bits, cgutils.false_bit))
        return context.make_tuple(builder, signature.return_type, [child, builder.extract_element(before, child)])

    return types.Tuple([types.int64, types.float64])(array, types.intp, types.float64), generate


def _prefetch(_typing: Any, array: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, keep_close, as_data = (cgutils.int32_t(flag) for flag in (0, 3, 1))
        address = _address(context, builder, signature.args[0], *arguments)
        builder.call(function, [address, for_reading, keep_close, as_data])

    return types.void(array, types.intp), generate


def _copy_bytes(_typing: Any, target: Any, at: Any, source: Any, start: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        to = _address(context, builder, signature.args[0], *arguments[0:2])
        origin = _address(context, builder, signature.args[2], *arguments[2:4])
        cgutils.raw_memcpy(builder, to, origin, arguments[4], 1)

    return types.void(target, types.intp, source, types.intp, types.intp), generate


node_sum: Any = intrinsic(_node_sum)
node_minimum: Any = intrinsic(_node_minimum)
node_search: Any = intrinsic(_node_search)
prefetch: Any = intrinsic(_prefetch)
copy_bytes: Any = intrinsic(_copy_bytes)


class _ContextForLoading:
    """Numba's target context, less the refresh that precedes a load from the cache.

    That imports all of Numba's implementations, and SciPy, which takes a second. A compiled kernel that allocates
    nothing needs none of them, and the compiler refreshes the real context for itself.
    """

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def refresh(self) -> None:
        pass


def _kernel(function: F) -> F:
    options: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
    try:
        kernel = numba.njit(cache=True, **options)(function)
    except RuntimeError:
        # Numba can write neither beside this file nor in the home folder, so each process compiles for itself.
        return cast(F, numba.njit(**options)(function))
    # With NUMBA_DISABLE_JIT it is the plain function.
    if kernel is not function:
        kernel.targetctx = _ContextForLoading(kernel.targetctx)
    return cast(F, kernel)


@_kernel
def gather(ring: Array, spare: Array, rows: Array, out: Array) -> None:
    size, width = ring.shape
    if len(out) != len(rows) * width:
        raise ValueError("The output does not have the size of the rows asked for.")
    for i in range(len(rows)):
        if not 0 <= rows[i] < size + len(spare):
            raise IndexError("A row is outside the column.")
        prefetch(ring, rows[i] * width)
        prefetch(ring, rows[i] * width + width - 1)
    for i in range(len(rows)):
        if rows[i] < size:
            copy_bytes(out, i * width, ring, rows[i] * width, width)
        else:
            copy_bytes(out, i * width, spare, (rows[i] - size) * width, width)


@_kernel
def repair(sums: Array, minima: Array, levels: Array, slots: Array, count: int) -> None:
    """Recomputes the ancestors of the leaves `slots[:count]`, one level at a time."""
    leaf_depth = len(levels) - 2
    for height in range(1, leaf_depth + 1):
        parents, children = levels[leaf_depth - height], levels[leaf_depth - height + 1]
        # Near the root, redoing the whole level is less work than visiting each leaf's ancestor.
        width = (levels[leaf_depth - height + 2] - children) // WIDTH
        for i in range(width if width < count else count):
            node = i if width < count else slots[i] >> 4 * height
            sums[parents + node] = node_sum(sums, children + node * WIDTH)
            minima[parents + node] = node_minimum(sums if height == 1 else minima, children + node * WIDTH)


@_kernel
def append(
    steps: Array,
    heads: Array,
    waiting: Array,
    leaves: Array,
    envs: Array,
    rewards: Array,
    terminated: Array,
    truncated: Array,
    same_seat: Array,
    capacity: int,
    n_step: int,
    priority: float,
    touched: Array,
) -> int:
    """Writes one step for each of `envs`, and lets the transitions whose n-step return it completes be drawn.

    With no `rewards` it ends those envs' returns where they stand. Returns how many leaves it changed.
    """
    size, num_envs, count = len(steps), len(heads), 0
    for i in range(len(envs)):
        env, keep = envs[i], 0
        if len(rewards):
            index = heads[env]
            heads[env] = index + num_envs
            waiting[env] += 1
            step = steps[index % size]
            step["index"], step["reward"], step["next_frame"] = index, rewards[i], heads[env] % size
            step["flags"] = TERMINATED | EPISODE_END if terminated[i] else EPISODE_END if truncated[i] else 0
            if len(same_seat) and not same_seat[i]:
                step["flags"] |= SEAT_CHANGES
            if not step["flags"] & EPISODE_END:
                keep = n_step - 1
            if index >= capacity:
                touched[count] = (index - capacity) % size
                leaves[touched[count]] = 0.0
                count += 1
        elif waiting[env]:
            steps[(heads[env] - num_envs) % size]["flags"] |= EPISODE_END
        while waiting[env] > keep:
            touched[count] = (heads[env] - waiting[env] * num_envs) % size
            leaves[touched[count]] = priority
            count += 1
            waiting[env] -= 1
    return count


@_kernel
def draw(
    sums: Array, levels: Array, targets: Array, slots: Array, smallest: float, beta: float, weights: Array
) -> None:
    """Turns uniform `targets` into leaves, one level at a time so that the batch's cache misses overlap.

    Weights are relative to the leaf `smallest`, or to the batch's smallest if that is infinity.
    """
    for i in range(len(targets)):
        targets[i] *= sums[0]
        slots[i] = 0
    for depth in range(1, len(levels) - 1):
        for i in range(len(targets)):
            child, passed = node_search(sums, levels[depth] + slots[i] * WIDTH, targets[i])
            targets[i] -= passed
            slots[i] = slots[i] * WIDTH + child
            prefetch(sums, levels[depth + 1] + slots[i] * WIDTH)
            prefetch(sums, levels[depth + 1] + slots[i] * WIDTH + 8)
    for i in range(len(targets)):
        targets[i] = sums[levels[-2] + slots[i]]
        smallest = targets[i] if targets[i] < smallest else smallest
    for i in range(len(targets)):
        weights[i, 0] = (smallest / targets[i]) ** beta


@_kernel
def n_step_returns(
    steps: Array,
    frames: Array,
    num_envs: int,
    n_step: int,
    gamma: float,
    clip: float,
    indices: Array,
    rewards: Array,
    dones: Array,
    discounts: Array,
) -> None:
    """The first half of `frames` holds slots. The second gets the frame that each return bootstraps from."""
    count = len(indices)
    for i in range(count):
        prefetch(steps, frames[i])
    for i in range(count):
        slot, total, discount = frames[i], 0.0, 1.0
        indices[i] = steps[slot]["index"]
        for _ in range(n_step):
            step = steps[slot]
            reward, flags = step["reward"], step["flags"]
            total += discount * (clip if reward > clip else -clip if reward < -clip else reward)
            discount *= -gamma if flags & SEAT_CHANGES else gamma
            frames[count + i] = step["next_frame"]
            dones[i, 0] = flags & TERMINATED
            if flags & EPISODE_END:
                break
            slot += num_envs if slot + num_envs < len(steps) else num_envs - len(steps)
        rewards[i, 0] = total
        discounts[i, 0] = 0.0 if dones[i, 0] else discount


@_kernel
def charge_costs(
    steps: Array,
    costs: Array,
    indices: Array,
    num_envs: int,
    n_step: int,
    gamma: float,
    prices: Array,
    allowances: Array,
    baselines: Array,
    discounts: Array,
    rewards: Array,
) -> None:
    """Each step of the n-step returns pays `prices`, [batch, limits], for its `costs` less the `allowances`.

    `baselines` are constants that are taken out of each cost's value. As potential-based shaping (Ng et al. 1999),
    they change no policy, even where episodes terminate.
    """
    for i in range(len(indices)):
        slot, total, discount = indices[i] % len(steps), 0.0, 1.0
        for k in range(len(baselines)):
            total -= prices[i, k] * baselines[k] * (1.0 - discounts[i, 0])
        for _ in range(n_step):
            for k in range(len(allowances)):
                total += discount * prices[i, k] * (costs[slot, k] - allowances[k])
            if steps[slot]["flags"] & EPISODE_END:
                break
            discount *= gamma
            slot = (slot + num_envs) % len(steps)
        rewards[i, 0] -= total


@_kernel
def count_steps_ahead(steps: Array, heads: Array, slots: Array, most: int, counts: Array) -> None:
    """How many stored steps of its episode begin with each slot's own, up to `most`."""
    size, num_envs = len(steps), len(heads)
    for i in range(len(slots)):
        slot, index = slots[i], steps[slots[i]]["index"]
        stored, counts[i] = (heads[index % num_envs] - index) // num_envs, 1
        while counts[i] < most and counts[i] < stored and not steps[slot]["flags"] & EPISODE_END:
            following = slot + num_envs if slot + num_envs < size else slot + num_envs - size
            # After a cut, which sets no flag, the step's next frame has moved to the pool.
            if steps[slot]["next_frame"] != following:
                break
            slot = following
            counts[i] += 1


@_kernel
def reprioritize(
    steps: Array, leaves: Array, indices: Array, errors: Array, alpha: float, epsilon: float, floor: float
) -> tuple[int, float]:
    """Returns how many leaves changed and the largest of them; or -1, with none changed, for a bad error.

    It overwrites `errors`, and the first `indices` with the slots that changed.
    """
    for i in range(len(errors)):
        if not abs(errors[i]) < 1e300:
            return -1, 0.0
    count, largest, slots = 0, 0.0, indices
    for i in range(len(indices)):
        slot = indices[i] % len(steps)
        if steps[slot]["index"] == indices[i] and leaves[slot] > 0.0:
            priority = abs(errors[i]) + epsilon
            slots[count] = slot
            errors[count] = (priority if priority > floor else floor) ** alpha
            count += 1
    for i in range(count):
        leaves[slots[i]] = 0.0
    # Where a batch names a transition twice, the larger priority wins.
    for i in range(count):
        leaves[slots[i]] = errors[i] if errors[i] > leaves[slots[i]] else leaves[slots[i]]
        largest = errors[i] if errors[i] > largest else largest
    return count, largest
