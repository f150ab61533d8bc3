"""The replay's hot loops, and the LLVM operations that they use. They share a file, since Numba's cache watches one.

A transition's index is `count * num_envs + env`, and its slot in the ring is that modulo the ring's size.

The priority tree is 16 wide and lies in one array, root first; `levels[d]` is where depth d begins. Each
parent is recomputed from its children in float64, so sums cannot drift. A leaf of 0 is never drawn.

An array of `changed` slots holds their count in its last place. A `span` is the first step and the end of a range.

The kernels use plain loops alone, since each array expression adds tenths of a second to a cold start.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rltrain.replay.compiling import kernel
from rltrain.utils.trees import Array

WIDTH = 16

_NODE = ir.VectorType(ir.DoubleType(), WIDTH)
_ZEROS = ir.Constant(_NODE, [0.0] * WIDTH)
STEP = np.dtype([("index", np.int64), ("reward", np.float32), ("next_frame", np.int32), ("flags", np.uint8)])
"""A ring row's scalars, side by side so that one cache line serves a whole step."""

TERMINATED, EPISODE_END, SEAT_CHANGES = 1, 2, 4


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


@kernel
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


@kernel
def look_up(table: Array, rows: Array, added: int, out: Array) -> None:
    if len(out) != len(rows):
        raise ValueError("The output does not have the size of the rows asked for.")
    for i in range(len(rows)):
        if not 0 <= rows[i] < len(table):
            raise IndexError("A row is outside the column.")
        out[i] = table[rows[i]] + added


@kernel
def unpack_bits(packed: Array, width: int, out: Array) -> None:
    """As `np.unpackbits` on each row, into flat rows of `width`."""
    if len(out) != len(packed) * width:
        raise ValueError("The output does not have the size of the rows asked for.")
    for i in range(len(packed)):
        for bit in range(width):
            out[i * width + bit] = packed[i, bit >> 3] >> (7 - (bit & 7)) & 1


@kernel
def follow_stacks(previous: Array, addresses: Array, stacks: Array) -> None:
    """Each row of `stacks` gets the addresses of a stack's frames, oldest first."""
    for i in range(len(addresses)):
        address = addresses[i]
        for age in range(stacks.shape[1] - 1, -1, -1):
            stacks[i, age], address = address, previous[address]


@kernel
def stop_at_jump(states: Array, next_states: Array, expected: Array, span: Array) -> None:
    """Ends the span before the first step whose states are not where the last one led. Each step is a row of bytes."""
    for step in range(span[0], span[1]):
        differs = 0
        for i in range(len(expected)):
            differs |= states[step, i] ^ (expected[i] if step == span[0] else next_states[step - 1, i])
        if differs:
            span[1] = step
            return


@kernel
def push_steps(ring: Array, heads: Array, ahead: int, source: Array, span: Array) -> None:
    """Copies the first bytes of each row of `source`, [steps, envs, bytes], to the slot `ahead` steps after its own."""
    (size, width), (_, num_envs, stride) = ring.shape, source.shape
    for step in range(span[0], span[1]):
        for env in range(num_envs):
            slot = (heads[env] + (step - span[0] + ahead) * num_envs) % size
            copy_bytes(ring, slot * width, source, (step * num_envs + env) * stride, width)


@kernel
def repair(sums: Array, minima: Array, levels: Array, changed: Array) -> None:
    """Recomputes the ancestors of these leaves, one level at a time."""
    leaf_depth, count = len(levels) - 2, changed[-1]
    for height in range(1, leaf_depth + 1):
        parents, children = levels[leaf_depth - height], levels[leaf_depth - height + 1]
        # Near the root, redoing the whole level is less work than visiting each leaf's ancestor.
        width = (levels[leaf_depth - height + 2] - children) // WIDTH
        for i in range(width if width < count else count):
            node = i if width < count else changed[i] >> 4 * height
            sums[parents + node] = node_sum(sums, children + node * WIDTH)
            minima[parents + node] = node_minimum(sums if height == 1 else minima, children + node * WIDTH)


@kernel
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
    span: Array,
    capacity: int,
    n_step: int,
    largest: Array,
    changed: Array,
) -> None:
    """Writes a span of steps for each of `envs`, and lets the transitions whose n-step return is complete be drawn.

    The columns are [steps, envs], flattened. With no `rewards` it ends those envs' returns where they stand.
    """
    size, num_envs, count = len(steps), len(heads), 0
    for i in range(span[0] * len(envs), span[1] * len(envs)):
        env, keep = envs[i % len(envs)], 0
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
                changed[count] = (index - capacity) % size
                leaves[changed[count]] = 0.0
                count += 1
        elif waiting[env]:
            steps[(heads[env] - num_envs) % size]["flags"] |= EPISODE_END
        while waiting[env] > keep:
            changed[count] = (heads[env] - waiting[env] * num_envs) % size
            leaves[changed[count]] = largest[0]
            count += 1
            waiting[env] -= 1
    changed[-1] = count


@kernel
def draw(
    sums: Array, minima: Array, levels: Array, targets: Array, slots: Array, within_batch: bool, weights: Array
) -> None:
    """Turns uniform `targets` into leaves, one level at a time so that the batch's cache misses overlap.

    Beta follows the targets. Weights are relative to the smallest leaf of the tree, or of the batch.
    """
    smallest, beta = np.inf if within_batch else minima[0], targets[-1]
    for i in range(len(slots)):
        targets[i] *= sums[0]
        slots[i] = 0
    for depth in range(1, len(levels) - 1):
        for i in range(len(slots)):
            child, passed = node_search(sums, levels[depth] + slots[i] * WIDTH, targets[i])
            targets[i] -= passed
            slots[i] = slots[i] * WIDTH + child
            prefetch(sums, levels[depth + 1] + slots[i] * WIDTH)
            prefetch(sums, levels[depth + 1] + slots[i] * WIDTH + 8)
    for i in range(len(slots)):
        targets[i] = sums[levels[-2] + slots[i]]
        smallest = targets[i] if targets[i] < smallest else smallest
    for i in range(len(slots)):
        weights[i, 0] = (smallest / targets[i]) ** beta


@kernel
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


@kernel
def price_costs(offsets: Array, references: Array, width: float, prices: Array) -> None:
    """Turns uniform `offsets` into ones from -1 to 1, and sets each price to its reference * (1 + `width` * offset)."""
    for i in range(len(offsets)):
        for k in range(len(references)):
            offsets[i, k] = 2 * offsets[i, k] - 1
            prices[i, k] = references[k] * np.float32(1 + width * offsets[i, k])


@kernel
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


@kernel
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


@kernel
def find_history(
    steps: Array,
    heads: Array,
    capacity: int,
    indices: Array,
    ahead: Array,
    is_continued: bool,
    blank_every: int,
    action_slots: Array,
    frame_slots: Array,
    counts: Array,
) -> None:
    """The slots before the step that is `ahead` of each index, newest first, and how many are of its own episode.

    If it `is_continued`, the first counts even if it ended an episode. Every `blank_every`-th row gets a count of 0.
    """
    size, num_envs, most = len(steps), len(heads), max(action_slots.shape[1], frame_slots.shape[1])
    for i in range(len(indices)):
        index, counts[i] = indices[i] + ahead[i] * num_envs, 0
        oldest, is_own = max(heads[index % num_envs] - capacity, 0), blank_every == 0 or i % blank_every != 0
        for age in range(most):
            index -= num_envs
            slot = index % size
            if age < action_slots.shape[1]:
                action_slots[i, age] = slot
            if age < frame_slots.shape[1]:
                frame_slots[i, age] = slot
            # After a cut, which may set no flag, the step's next frame has moved to the pool.
            goes_on = steps[slot]["next_frame"] == (slot + num_envs) % size and not steps[slot]["flags"] & EPISODE_END
            is_own = is_own and index >= oldest and (goes_on or (is_continued and age == 0))
            counts[i] += is_own


@kernel
def copy_history(values: Array, counts: Array, start: int, stride: int, carries: Array) -> None:
    """Copies each row's first `counts` steps of `values`, [rows, steps, numbers], and puts zeros for the others."""
    for i in range(len(values)):
        for age in range(values.shape[1]):
            for k in range(values.shape[2]):
                carries[i, start + age * stride + k] = np.float32(values[i, age, k]) if age < counts[i] else 0
        carries[i, -1] = counts[i]


@kernel
def error_sizes(errors: Array, relative_floor: float, epsilon: float, sizes: Array) -> None:
    """The absolute errors, as multiples of the floor if there is a `relative_floor`."""
    total = 0.0
    for i in range(len(errors)):
        sizes[i] = abs(errors[i])
        total += sizes[i]
    for i in range(len(errors) if relative_floor else 0):
        sizes[i] /= relative_floor / len(errors) * total + epsilon


@kernel
def reprioritize(
    steps: Array,
    leaves: Array,
    indices: Array,
    errors: Array,
    alpha: float,
    epsilon: float,
    floor: float,
    largest: Array,
    changed: Array,
) -> bool:
    """Returns whether an error is NaN or infinite, and then changes no leaf. It overwrites `errors`."""
    for i in range(len(errors)):
        if not abs(errors[i]) < 1e300:
            return True
    count = 0
    for i in range(len(indices)):
        slot = indices[i] % len(steps)
        if steps[slot]["index"] == indices[i] and leaves[slot] > 0.0:
            priority = abs(errors[i]) + epsilon
            changed[count] = slot
            errors[count] = (priority if priority > floor else floor) ** alpha
            count += 1
    for i in range(count):
        leaves[changed[i]] = 0.0
    # Where a batch names a transition twice, the larger priority wins.
    for i in range(count):
        leaves[changed[i]] = errors[i] if errors[i] > leaves[changed[i]] else leaves[changed[i]]
        largest[0] = errors[i] if errors[i] > largest[0] else largest[0]
    changed[-1] = count
    return False
