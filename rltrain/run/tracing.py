"""Records every step of an evaluation, as the env saw it, without changing how the evaluation is played."""

import logging
import math
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from rltrain.envs.engine import Engine, Fault
from rltrain.sampler.core import DirectSamplerCore
from rltrain.specs.columns import action_columns, observation_columns
from rltrain.specs.info import INFO, KIND
from rltrain.specs.spaces import EnvSpec, leaf_name, space_tree
from rltrain.specs.team import Team
from rltrain.storage.traces import OWN_COLUMNS, OWN_PREFIXES, Steps, Trace
from rltrain.utils.redaction import redacted
from rltrain.utils.trees import Array, Tree, TreePath, descend, tree_map, walk

log = logging.getLogger(__name__)

_LARGEST_PICTURE = 1024


class _Leaf(NamedTuple):
    group: str
    """Its field in `Steps`."""
    path: TreePath
    columns: list[str]


class Tracer:
    def __init__(self, trace: Trace, spec: EnvSpec, frames: int, quotas: Array, only_seed: int | None) -> None:
        """`spec` is the policy's, which has the columns' names. `quotas` is each env's number of episodes."""
        self.trace, self.is_stacked, self._quotas, self._only_seed = trace, frames > 1, quotas, only_seed
        self.leaves = list(_named_leaves(spec := spec.unstacked(frames)))
        self._team = Team(spec) if spec.is_team else None

    def leaves_in(self, observation: Tree) -> list[_Leaf]:
        """An agent that is absent has only a placeholder, and its action never reaches the env."""
        if not self._team:
            return self.leaves
        present = set(self._team.present_in(observation))
        return [leaf for leaf in self.leaves if leaf.path[0] in present]

    def attach(self, core: DirectSamplerCore) -> None:
        core.engine = _TracedEngine(core, self)

    def wants(self, env: int, number: int, seed: int) -> bool:
        """Envs in lockstep play on beyond their quotas, until the last has met its own."""
        return number < self._quotas[env] and self._only_seed in (None, seed)


def warn_of_pictures(spec: EnvSpec) -> None:
    for path, leaf in walk(space_tree(spec.observation_space)):
        if _is_picture(leaf.shape):
            log.warning("%s is left out of the trace and the page, since its shape is %s.", leaf_name(path), leaf.shape)


def _is_picture(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and math.prod(shape) > _LARGEST_PICTURE


def _named_leaves(spec: EnvSpec) -> Iterator[_Leaf]:
    """A name that another column has, or could have, gets its group as a prefix."""
    groups = {
        "observation": (spec.observation_space, observation_columns(spec)),
        "action": (spec.action_space, action_columns(spec)),
    }
    counts, given = Counter([*OWN_COLUMNS, *groups["observation"][1], *groups["action"][1]]), set()

    def distinct(name: str, group: str) -> str:
        is_taken = counts[name] > 1 or name.startswith(OWN_PREFIXES)
        while is_taken:
            name = f"{group}_{name}"
            is_taken = name in counts or name in given
        given.add(name)
        return name

    for group, (space, names) in groups.items():
        remaining = iter(names)
        for path, leaf in walk(space_tree(space)):
            columns = [distinct(next(remaining), group) for _ in range(math.prod(leaf.shape))]
            if not (group == "observation" and _is_picture(leaf.shape)):
                yield _Leaf(f"{group}s", path, columns)


class _Recording:
    """One episode's values as raw bytes, which take a fraction of the room that an array for each step would."""

    def __init__(self, identity: tuple[int, int]) -> None:
        self.identity, self.length, self.inner_score = identity, 0, 0.0
        self._parts: dict[tuple[str, Any, np.dtype[Any], tuple[int, ...]], tuple[array[int], bytearray]] = {}

    def add(self, group: str, key: Any, value: Array | np.generic) -> None:
        """A key's dtype and shape may differ from step to step."""
        if (part := (group, key, value.dtype, value.shape)) not in self._parts:
            self._parts[part] = array("q"), bytearray()
        steps, data = self._parts[part]
        steps.append(self.length)
        data += value.tobytes()

    def to_steps(self, leaves: list[_Leaf]) -> Steps:
        groups: dict[str, dict[str, Array]] = {group: {} for group in Steps._fields}
        names_of = {(leaf.group, leaf.path): leaf.columns for leaf in leaves}
        for (group, key, dtype, shape), (steps, data) in self._parts.items():
            names = names_of[group, key] if (group, key) in names_of else _entry_names(key, shape)
            for name, values in zip(names, np.frombuffer(data, dtype).reshape(len(steps), -1).T, strict=True):
                if len(steps) == self.length:
                    groups[group][name] = values
                else:
                    gaps = np.full(self.length, np.nan, np.result_type(dtype, np.float32))
                    column = groups[group].get(name, gaps)
                    groups[group][name] = column = column.astype(np.result_type(column, gaps))
                    column[np.asarray(steps)] = values
        # The env does not know that an evaluation's step limit has ended its episode.
        ends = groups["outcomes"]
        ends["truncated"][-1] |= not ends["terminated"][-1]
        return Steps(**groups)


def _entry_names(key: str, shape: tuple[int, ...]) -> list[str]:
    """As in `info_per_step`, an array of one number counts as that number."""
    name = redacted(unquote(key.removeprefix(INFO)))
    return [name] if math.prod(shape) == 1 else [name + "".join(map("[{}]".format, at)) for at in np.ndindex(shape)]


class _TracedEngine(Engine):
    def __init__(self, core: DirectSamplerCore, tracer: Tracer) -> None:
        self._core, self._engine, self._tracer = core, core.engine, tracer
        self.spec, self.num_envs, self.out = core.engine.spec, core.engine.num_envs, core.engine.out
        vars(self).update(ask=core.engine.ask, ask_all=core.engine.ask_all)
        self._open: dict[int, _Recording] = {}

    def step(self, actions: Tree) -> Sequence[Fault]:
        core, out, tracer = self._core, self.out, self._tracer
        for row, start in enumerate(core.episodes.started_at):
            if start == core.episodes.steps - 1:
                self._begin(row)
        # These are copied first, since an env may change its action in place.
        for row, recording in self._open.items():
            frame = tree_map(itemgetter((row, -1) if tracer.is_stacked else row), out.obs)
            for group, path, _ in tracer.leaves_in(frame):
                recording.add(group, path, descend(actions, path)[row] if group == "actions" else descend(frame, path))
        faults = self._engine.step(actions)
        infos, rewards = self.ask_all("step_infos"), core.match.own_rewards(out.rewards) if core.match else out.rewards
        for row, recording in list(self._open.items()):
            if out.engine_status[row]:
                # The sampler drops this episode too, and begins another in its place.
                del self._open[row]
                continue
            reward = rewards[row]
            if core.traits.wraps_rewards and core.score == "inner":
                before, recording.inner_score = recording.inner_score, self.ask(row, "inner_score")
                reward = np.float32(recording.inner_score - before)
            outcomes = {"reward": reward, "terminated": out.terminated[row], "truncated": out.truncated[row]}
            for name, value in (outcomes | ({"own_move": core.match.was_own_move[row]} if core.match else {})).items():
                recording.add("outcomes", name, value)
            for name, value in infos.get(row, {}).items():
                if not name.endswith(KIND):
                    recording.add("info", name, value)
            recording.length += 1
        return faults

    def reset(self, rows: Sequence[int], seeds: Sequence[int]) -> Sequence[Fault]:
        return self._engine.reset(rows, seeds)

    def close(self) -> None:
        try:
            for row in list(self._open):
                self._save_if_finished(row)
        finally:
            self._engine.close()

    def _begin(self, row: int) -> None:
        self._save_if_finished(row)
        episodes = self._core.episodes
        if self._tracer.wants(*episodes.identity(row), *episodes.seeds([row])):
            self._open[row] = _Recording(episodes.identity(row))

    def _save_if_finished(self, row: int) -> None:
        if (recording := self._open.pop(row, None)) and recording.identity != self._core.episodes.identity(row):
            self._tracer.trace.save(*recording.identity, recording.to_steps(self._tracer.leaves))
