"""Replay that begins with a data set. The data has a buffer of its own, so that nothing overwrites it."""

from typing import Any

import numpy as np
from torch import Tensor

from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.columns import as_flat
from rltrain.specs.batch import FIRST_LOGGED_INDEX, MEMORIES, TransitionBatch, fields_of, new_sequences
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.utils.trees import Array, leaves, tree_map


class MixedReplay:
    """Each batch begins with `share` of its rows from the data, or with all while there is nothing else.

    Either part is drawn by its own priorities, and has its own importance weights.
    """

    can_sample = True

    def __init__(self, data: ReplayBuffer, online: Any, share: float, rewards: list[float], rules: Any) -> None:
        """`online` is any replay, or `None` in a run that takes no env step. `rewards` are the data's least and most.

        `rules` are those by which the data was read. They are saved, so that a resume reads the same transitions.
        """
        self.data, self.online, self._share, self._rules = data, online, share, rules
        self.reward_clip, self._rewards = data.reward_clip, rewards
        self._parts: dict[tuple[str, int], tuple[TransitionBatch, list[tuple[Array, Array]]]] = {}
        self._drawn: dict[str, TransitionBatch] = {}

    @property
    def gamma(self) -> float:
        return self.data.gamma

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        self.data.gamma = self.online.gamma = gamma

    @property
    def other_rewards(self) -> list[float]:
        return [*self._rewards, *self.data.other_rewards]

    def empty_batch(self, n: int, has_masks: bool = False) -> TransitionBatch:
        self._has_masks, batch = has_masks, self.data.empty_batch(n, has_masks)
        if batch.sequences and self.online is not None:
            # Each of the two parts rounds its number of sequences up.
            length, count, memory_size = batch.sequences[MEMORIES].shape
            batch.attach(sequences=new_sequences(self.data.observation_space, batch, length, count + 1, memory_size))
        return batch

    def add_block(self, block: TrajectoryBlock) -> None:
        self.online.add_block(block)

    def sample(self, n: int, out: TransitionBatch) -> TransitionBatch:
        from_data = round(self._share * n) if self.online is not None and self.online.can_sample else n
        self._drawn = {}
        for name, start, stop in (("data", 0, from_data), ("online", from_data, n)):
            if stop > start:
                self._drawn[name] = self._draw(name, out, start, stop)
        if out.sequences:
            _join_sequences([tree_map(Tensor.numpy, part.sequences) for part in self._drawn.values()], out)
        indices = out.arrays.indices[:from_data]
        np.subtract(FIRST_LOGGED_INDEX, indices, out=indices)
        return out

    def update_priorities(self, indices: Any, td_errors: Array) -> None:
        indices = as_flat(indices)
        from_data = np.count_nonzero(indices <= FIRST_LOGGED_INDEX)
        if from_data:
            self.data.update_priorities(FIRST_LOGGED_INDEX - indices[:from_data], td_errors[:from_data])
        if from_data < len(indices) and self.online is not None:
            self.online.update_priorities(indices[from_data:], td_errors[from_data:])

    def statistics(self, batch: TransitionBatch | None = None) -> dict[str, float]:
        drawn = self._drawn if batch else {}
        own = {f"data_{name}": value for name, value in self.data.statistics(drawn.get("data")).items()}
        own.pop("data_sample_age", None)
        return own if self.online is None else own | self.online.statistics(drawn.get("online"))

    def state_to_save(self) -> dict[str, Any]:
        data = self.data.sampling_state()
        # Under uniform replay every priority is 1, as it is when the data is loaded, so none is saved.
        data["leaves"] = data["leaves"] if self.data.per else data["leaves"][:0]
        online = None if self.online is None else self.online.state_to_save()
        return {"data": data, "online": online, "rules": list(self._rules)}

    def unsaved_state(self) -> dict[str, str]:
        return self.data.unsaved_state() | ({} if self.online is None else self.online.unsaved_state())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.data.load_sampling_state(state["data"])
        if self.online is not None:
            self.online.load_state_dict(state["online"])

    def _draw(self, name: str, out: TransitionBatch, start: int, stop: int) -> TransitionBatch:
        buffer = getattr(self, name)
        if (key := (name, stop - start)) not in self._parts:
            part = buffer.empty_batch(stop - start, self._has_masks)
            sources, targets = (
                map(Tensor.numpy, leaves(fields_of(batch) | {"sequences": None})) for batch in (part, out)
            )
            self._parts[key] = part, [(s, t[start:stop]) for s, t in zip(sources, targets, strict=True)]
        part, pairs = self._parts[key]
        buffer.sample(stop - start, part)
        for source, target in pairs:
            target[...] = source
        return part


def _join_sequences(parts: list[dict[str, Any]], out: TransitionBatch) -> None:
    """Lays the parts' sequences side by side, and repeats the first where that leaves room."""
    joined = tree_map(Tensor.numpy, out.sequences)
    total, counts = joined[MEMORIES].shape[1], [part[MEMORIES].shape[1] for part in parts]

    def join(target: Array, *sources: Array) -> None:
        np.concatenate(sources, axis=1).take(np.arange(total), axis=1, out=target, mode="wrap")

    for name in ("states", MEMORIES):
        tree_map(join, joined[name], *(part[name] for part in parts))
    for name in ("steps", "last_steps"):
        places = [divmod(part[name], count) for part, count in zip(parts, counts, strict=True)]
        joined[name][:] = np.concatenate([step * total + own + sum(counts[:i]) for i, (step, own) in enumerate(places)])
    joined["last_actions"][:] = np.concatenate([part["last_actions"] for part in parts])
