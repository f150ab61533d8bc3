"""Digests of all the state that some objects' Python code can reach. A resume is exact only if all of it comes back."""

import hashlib
import itertools
import marshal
import random
import secrets
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from rltrain.inspection.contents import SCALARS, is_tensor
from rltrain.inspection.walker import Scope, Walker, instructions
from rltrain.utils.users_code import is_library_code

SHARED = " (of the class)"
"""Ends the name of an attribute that every instance shares."""

_CHUNK = 2**20
_END = object()


def state_digests(
    objects: Sequence[Any], ignored: Collection[str] = (), skips: Callable[[Any], bool] = lambda _: False
) -> dict[str, str]:
    """A digest of each attribute, class attribute and global that a user's objects and functions can reach.

    `ignored` are attributes of the objects themselves. A value that `skips` accepts is not looked into.
    """
    objects = [thing for thing in objects if thing is not None and not is_library_code(thing)]
    digests = Digests(Walker(objects), objects, skips)
    own = [pair for thing in objects for pair in digests.parts_of(thing, ignored)]
    return digests.by_name(itertools.chain(own, digests.shared()))


def changed_names(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    return [name for name in {**before, **after} if before.get(name) != after.get(name)]


class Digests:
    """A hash tree over what a walker finds, so a table that several objects share is read once."""

    shared_scopes: Collection[str] = ("class", "global")
    """Their variables get digests of their own from `shared`, and are no part of the digest of what leads to them."""

    def __init__(self, walker: Walker, roots: Iterable[Any] = (), skips: Callable[[Any], bool] = lambda _: False):
        """The `roots` are read with `parts_of`, and a reference to one adds nothing."""
        self.walker, self._skips = walker, skips
        # A checkpoint saves the global generators by itself.
        generators = random._inst, np.random.mtrand._rand, getattr(sys.modules.get("torch"), "default_generator", None)
        # Each value is kept beside its digest, so that its id is not reused.
        self._digests = {id(value): (b"root,", value) for value in (*roots, *generators)}
        self._modules: list[ModuleType] = []
        self._variables: dict[tuple[int, str, str], tuple[str, Any, Any]] = {}

    def parts_of(self, root: Any, ignored: Collection[str] = ()) -> Iterator[tuple[str, Any]]:
        """Its attributes, and under its own name anything else that it holds."""
        node, name = self.walker.open(root), getattr(root, "__qualname__", type(root).__name__)
        self._note_shared(node.scopes)
        yield name, [*node.items, *(node.kind.read(root) if node.kind.is_native else ())]
        for scope in node.scopes:
            if scope.kind not in self.shared_scopes:
                yield from ((f"{name}.{key}", value) for key, value in scope.values.items() if key not in ignored)

    def by_name(self, values: Iterable[tuple[str, Any]]) -> dict[str, str]:
        digests: dict[str, str] = {}
        for name, value in values:
            digests[name] = hashlib.sha256(digests.get(name, "").encode() + self.of(value)).hexdigest()[:16]
        return digests

    def shared(self) -> Iterator[tuple[str, Any]]:
        """The variables that the values so far lead to. Digesting one may lead to more, which are then yielded too."""
        count = 0
        while True:
            for module in self._modules:
                # Code that was met since may name more of its variables.
                self._note_shared(self.walker.open(module).scopes)
            if not (new := list(itertools.islice(self._variables.values(), count, None))):
                return
            count += len(new)
            yield from ((name, value) for name, value, _ in new)

    def of(self, root: Any) -> bytes:
        """It keeps its own stack, so any depth will do."""
        stack: list[tuple[Any, Any, Iterator[Any]]] = []
        depths: dict[int, int] = {}
        value, result = root, b""
        while True:
            if value is _END:
                done, hasher, _ = stack.pop()
                result = hasher.digest()
                self._digests[id(done)] = result, done
            elif type(value) in SCALARS:
                result = (hex(value) if type(value) is int else ascii(value)).encode() + b","
            elif id(value) in self._digests:
                result = self._digests[id(value)][0]
            elif id(value) in depths:
                result = b"cycle %d," % (len(stack) - depths[id(value)])
            else:
                depths[id(value)], result, hasher = len(stack), type(value).__name__.encode(), hashlib.sha256()
                try:
                    children = [] if self._skips(value) else self._children(value, hasher)
                except Exception:
                    # What cannot be read cannot be shown to be the same.
                    children = [secrets.token_hex()]
                stack.append((value, hasher, iter(children)))
            if not stack:
                return result
            stack[-1][1].update(result)
            value = next(stack[-1][2], _END)

    def name_of(self, scope: Scope, name: str) -> str:
        return f"{scope.owner}.{name}" + SHARED * (scope.kind == "class")

    def _children(self, value: Any, hasher: Any) -> list[Any]:
        """Bulk data goes straight into `hasher`."""
        kind, items, scopes = self.walker.open(value)
        self._note_shared(scopes)
        items += kind.read(value) if kind.is_native else _unlisted_state(value, hasher)
        if isinstance(value, ModuleType):
            self._modules.append(value)
        elif isinstance(value, set | frozenset):
            # A set's order differs from one process to the next.
            items = sorted(map(self.of, items))
        if SCALARS.issuperset(map(type, items)):
            # Later versions of this format tell equal strings apart by their identity.
            try:
                hasher.update(marshal.dumps(items, 2))
            except ValueError:
                # A discrete action passes for an `int` everywhere but here.
                hasher.update(marshal.dumps([int(item) if type(item) in (int,) else item for item in items], 2))
            items = []
        return [*items, *(scope.values for scope in scopes if scope.kind not in self.shared_scopes)]

    def _note_shared(self, scopes: list[Scope]) -> None:
        for scope in scopes:
            for name, value in scope.values.items() if scope.kind in self.shared_scopes else ():
                key = id(scope.live), scope.owner, name
                self._variables.setdefault(key, (self.name_of(scope, name), value, scope.live))


def _unlisted_state(value: Any, hasher: Any) -> list[Any]:
    """What only a digest reads: an array's numbers, and what tells apart two objects with the same items."""
    if is_tensor(value):
        dense = value.detach().cpu().to_dense()
        return [(dense.double() if dense.is_floating_point() else dense.resolve_conj()).numpy()]
    if isinstance(value, np.random.Generator):
        return [getattr(value.bit_generator.seed_seq, "n_children_spawned", None)]
    if isinstance(value, FunctionType) and value.__name__ == "<lambda>":
        return [instructions(value.__code__)]
    if not isinstance(value, np.ndarray):
        return [value.maxlen] if hasattr(type(value), "maxlen") else []
    # A read-only file may be larger than memory, and cannot have been changed through this array.
    if not (value.dtype.hasobject or (isinstance(value, np.memmap) and value.mode == "r" and value.size > _CHUNK)):
        plain = np.asarray(value)
        flat = plain.reshape(-1) if plain.flags.c_contiguous else plain.flat
        for start in range(0, value.size, _CHUNK):
            hasher.update(flat[start : start + _CHUNK].tobytes())
    return [value.shape, value.dtype.str, getattr(value, "mask", None)]
