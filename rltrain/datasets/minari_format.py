"""Minari's data sets, which Minari itself reads and writes."""

import contextlib
import logging
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rltrain.datasets.dataset import KEY, DataSet, Transitions, fault_at
from rltrain.datasets.spaces import check_same_spaces
from rltrain.specs.spaces import MASK_KEY, EnvSpec, allocate, has_mask_key, leaf_name, space_tree
from rltrain.utils.errors import RltrainError, SettingError, describe
from rltrain.utils.trees import Array, Tree, leaves, tree_map, walk

log = logging.getLogger(__name__)


class Episode(NamedTuple):
    """Observations and masks have one more row than actions and rewards."""

    observations: Tree
    actions: Tree
    rewards: Array
    masks: Tree
    is_terminated: bool


class MinariDataSet(DataSet):
    declared: EnvSpec

    def __init__(self, folder: Path, dropped_keys: Iterable[str] = ()) -> None:
        import minari
        from minari.dataset.minari_storage import is_image_space

        self._folder = folder
        with self._reading():
            self._data = data = minari.MinariDataset(folder)
            about = data.storage.get_episode_metadata(data.episode_indices)
            self.lengths = np.array([episode["total_steps"] for episode in about], np.int64)
            first = next(iter(data.iterate_episodes()), None)
        observations: Any = data.observation_space
        if isinstance(observations, spaces.Dict):
            observations = spaces.Dict([pair for pair in observations.items() if pair[0] not in dropped_keys])
        self.declared = EnvSpec.without_mask(observations, data.action_space)
        self._has_mask_key = has_mask_key(observations, data.action_space)
        self.has_masks = bool(self.declared.mask_size) and first is not None and self._masks_of(first) is not None
        images = [path for path, leaf in walk(space_tree(self.declared.observation_space)) if is_image_space(leaf)]
        if images and data.storage.jpeg_encoding:
            log.warning(
                "%s: Minari has stored %s as lossy JPEG, so the pictures differ from the env's, and fine detail and colour "
                "may be gone. Record the data set again with jpeg_encoding=False.", KEY, leaf_name(images[0]),
            )  # fmt: skip

    def spec(self, action_bounds: list[float] | None) -> EnvSpec:
        return self.declared.bounded(*action_bounds) if action_bounds else self.declared

    def chunks(self) -> Iterator[Transitions]:
        with self._reading():
            for episode in self._data.iterate_episodes():
                steps, number = len(episode.rewards), int(episode.id)
                flags = np.logical_or(np.ravel(episode.terminations), np.ravel(episode.truncations))
                if flags[:-1].any():
                    raise fault_at(number, int(flags.argmax()), "it is flagged as the end, and the episode goes on")
                if (rows := len(leaves(episode.observations)[0])) != steps + 1:
                    problem = f"{steps} steps need {steps + 1} observations, with the final one, and there are {rows}"
                    raise fault_at(number, min(rows, steps), problem)
                masks = self._masks_of(episode) if self.has_masks else None
                if self.has_masks and masks is None:
                    raise fault_at(number, 0, f"it has no {MASK_KEY}, and the first episode has")
                is_last, is_terminal = np.arange(steps) == steps - 1, np.ravel(episode.terminations)[-1:].any()
                if steps:
                    yield Transitions(
                        source=self,
                        rows=self.starts[number] + np.arange(steps),
                        observations=tree_map(lambda rows: rows[:-1], episode.observations),
                        next_observations=tree_map(lambda rows: rows[1:], episode.observations),
                        actions=episode.actions,
                        rewards=episode.rewards,
                        terminated=is_last & is_terminal,
                        truncated=is_last & ~is_terminal,
                        masks=masks,
                    )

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
    """In Minari's own folder, one name that it cannot parse would stop it from listing any data set."""
    from minari.dataset.minari_dataset import DATASET_ID_RE

    root, folder = folder_of_id("").resolve(), folder.resolve()
    name = folder.relative_to(root).as_posix() if folder.is_relative_to(root) else folder.name
    tidy = re.sub(r"[^\w/-]", "_", name) + ("" if re.search(r".-v\d+$", name) else "-v0")
    if not folder.is_relative_to(root):
        return tidy
    if tidy != name:
        raise SettingError("--output", f"in Minari's own folder, the name must be an id. Use {root / tidy}.")
    if not DATASET_ID_RE.fullmatch(name):
        raise SettingError("--output", f"Minari cannot parse the id {name}: a namespace needs two characters or more.")
    for parent in (root / part for part in Path(name).parents):
        if (parent / "data").exists() or (parent != root and parent.name == "data"):
            raise SettingError("--output", f"Minari would not find it under {parent}: it reserves the name data.")
    return tidy


def check_can_store(spec: EnvSpec) -> None:
    """Writes one step and reads it back, since Minari accepts some spaces that it then cannot read."""
    step = Episode(allocate(spec.observation_space, 2), allocate(spec.action_space, 1), np.zeros(1), None, True)
    try:
        with tempfile.TemporaryDirectory() as folder:
            write_episodes(Path(folder), spec, [step], None, dataset_id="trial-v0")
            data = MinariDataSet(Path(folder) / "data")
            check_same_spaces(data.spec(None), spec, frame_stack=1, has_own_bounds=False)
            (chunk,) = data.chunks()
            tree_map(np.equal, (step.observations, step.actions), (chunk.observations, chunk.actions))
    except Exception as error:
        raise SettingError(
            "RUN",
            f"Minari cannot store and read back the steps of an env that {spec}. The keys of a Dict must be text with no "
            "slash. Rename them with a wrapper in env.wrappers.",
        ) from error


def write_episodes(folder: Path, spec: EnvSpec, episodes: Iterable[Episode], env_spec: Any, **metadata: str) -> None:
    """`env_spec` is Gymnasium's, if one describes the env."""
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    # By default, Minari would store images as lossy JPEG.
    storage = MinariStorage.new(
        folder / "data", spec.observation_space, spec.action_space, env_spec, jpeg_encoding=False
    )
    storage.update_metadata(metadata | {"minari_version": minari.__version__})

    def as_buffer(episode: Episode) -> Any:
        is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
        columns: dict[str, Any] = {"terminations": is_last & episode.is_terminated, "rewards": episode.rewards}
        columns["truncations"] = is_last & (not episode.is_terminated)
        infos = {} if episode.masks is None else {MASK_KEY: episode.masks}
        return EpisodeBuffer(observations=episode.observations, actions=episode.actions, infos=infos, **columns)

    storage.update_episodes(map(as_buffer, episodes))
