"""Minari's data sets, which Minari itself reads and writes."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rltrain.base.errors import RltrainError, SettingError, describe
from rltrain.base.trees import leaves
from rltrain.data.spaces import MASK_KEY, EnvSpec, has_mask_key
from rltrain.datasets.pieces import KEY, Piece, fault_at


class MinariDataSet:
    def __init__(self, folder: Path, dropped_keys: Iterable[str] = ()) -> None:
        import minari

        self._folder = folder
        with self._reading():
            self._data = data = minari.MinariDataset(folder)
            about = data.storage.get_episode_metadata(data.episode_indices)
            self.lengths = np.array([episode["total_steps"] for episode in about], np.int64)
            first = next(iter(data.iterate_episodes()), None)
        observations: Any = data.observation_space
        if isinstance(observations, spaces.Dict):
            observations = spaces.Dict([pair for pair in observations.items() if pair[0] not in dropped_keys])
        self.declared: EnvSpec | None = EnvSpec.without_mask(observations, data.action_space)
        self._has_mask_key = has_mask_key(observations, data.action_space)
        self.has_masks = bool(self.declared.mask_size) and first is not None and self._masks_of(first) is not None

    def spec(self, action_bounds: list[float] | None) -> EnvSpec:
        assert self.declared
        return self.declared.bounded(*action_bounds) if action_bounds else self.declared

    def pieces(self) -> Iterator[Piece]:
        with self._reading():
            for episode in self._data.iterate_episodes():
                steps, number = len(episode.rewards), int(episode.id)
                flags = np.logical_or(np.ravel(episode.terminations), np.ravel(episode.truncations))
                if flags[:-1].any():
                    raise fault_at(number, int(flags.argmax()), "it is flagged as the end, and the episode goes on")
                if (rows := len(leaves(episode.observations)[0])) != steps + 1:
                    raise fault_at(
                        number,
                        min(rows, steps),
                        f"{steps} steps need {steps + 1} observations, with the one that the last leads to, and there are {rows}",
                    )
                masks = self._masks_of(episode) if self.has_masks else None
                if self.has_masks and masks is None:
                    raise fault_at(number, 0, f"it has no {MASK_KEY}, and the first episode has")
                ending: Any = "terminated" if np.ravel(episode.terminations)[-1:].any() else "truncated"
                yield Piece(number, 0, episode.observations, episode.actions, episode.rewards, masks, ending)

    def _masks_of(self, episode: Any) -> Any:
        return (episode.observations if self._has_mask_key else episode.infos or {}).get(MASK_KEY)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except RltrainError:
            raise
        except Exception as error:
            raise SettingError(KEY, f"Minari cannot read {self._folder}: {describe(error)}") from error


def folder_of_id(name: str) -> Path:
    """Where Minari keeps the data set of this id. Nothing is downloaded."""
    from minari.storage import get_dataset_path

    return Path(get_dataset_path(name))


def id_for(folder: Path) -> str:
    root = folder_of_id("").absolute()
    name = folder.relative_to(root).as_posix() if folder.is_relative_to(root) else folder.name
    tidy = re.sub(r"[^\w/-]", "_", name) + ("" if re.search(r"-v\d+$", name) else "-v0")
    if folder.is_relative_to(root) and tidy != name:
        raise SettingError("--output", f"in Minari's own folder, the name must be an id. Use {root / tidy}.")
    return tidy


def write_episodes(folder: Path, spec: EnvSpec, episodes: Iterable[Piece], env_spec: Any, **metadata: str) -> None:
    """Each piece is a whole episode. `env_spec` is Gymnasium's, if one describes the env."""
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    # By default, Minari would store images as lossy JPEG.
    storage = MinariStorage.new(
        folder / "data", spec.observation_space, spec.action_space, env_spec, jpeg_encoding=False
    )
    storage.update_metadata(metadata | {"minari_version": minari.__version__})

    def as_buffer(piece: Piece) -> Any:
        is_last = np.arange(len(piece.rewards)) == len(piece.rewards) - 1
        columns: dict[str, Any] = {
            "rewards": piece.rewards,
            "terminations": is_last & (piece.ending == "terminated"),
            "truncations": is_last & (piece.ending == "truncated"),
        }
        infos = {} if piece.masks is None else {MASK_KEY: piece.masks}
        return EpisodeBuffer(observations=piece.observations, actions=piece.actions, infos=infos, **columns)

    storage.update_episodes(map(as_buffer, episodes))
