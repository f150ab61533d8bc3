"""The task that a score belongs to. It is stored with each score, and only scores of one task are compared."""

import dataclasses
import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from rltrain.utils.trees import merged, texts_in, walk

OPPONENT = "trainer.eval_opponent"
SAMPLE_KEYS = ("trainer.eval_episodes", "trainer.eval_envs", "trainer.verdict_steps")
"""Like the seed, these choose the episodes. They change one run's score, but not the quantity that it estimates."""

_BUILT_IN_OPPONENTS = ("random", "heuristic", "minimax", "self")
# These belong to the agent's side: what it observes of the env, and how its actions are scaled and limited.
_AGENTS_KEYS = ("frame_stack", "drop_keys", "action_bounds", "max_action_change", "vectorized")
_DEFAULTS = {"env.score": "inner", "env.wrappers": [], "trainer.eval_stochastic": False, "trainer.timeout_reward": -1}


@dataclass
class Task:
    settings: dict[str, Any]
    """See `evaluation_settings`."""
    contents: dict[str, str] = field(default_factory=dict)
    """A digest of each definition, data file, global and opponent that the env uses, by the name that messages show."""
    sources: dict[str, str] = field(default_factory=dict)
    """Each file's SHA-256, and the opponent's folder. They are compared where one side has no `contents` for them."""
    training_only: list[str] = field(default_factory=list)
    """The `contents` that evaluation does not use. They are no part of the task, but the policy depends on them."""
    written: list[str] = field(default_factory=list)
    """Files and globals that the env was seen to change, such as a log or a counter. They are no part of the task."""

    def changes(self, other: "Task") -> list[str]:
        """The names of what differs in the two evaluations."""
        keys = [key for key in self.settings | other.settings if _differ(self.settings, other.settings, key)]
        return keys + self.content_changes(other)

    def content_changes(self, other: "Task") -> list[str]:
        return self.edits(other, ignored=[*self.training_only, *other.training_only])

    def edits(self, other: "Task", ignored: Collection[str] = ()) -> list[str]:
        """The contents that differ, including training's. One that only one side has follows from some other change."""
        shared = [name for name in self.contents if name in other.contents]
        names = [name for name in shared if self.contents[name] != other.contents[name]]
        names += [
            name for name, old in self.sources.items() if name not in shared and other.sources.get(name, old) != old
        ]
        return [name for name in names if name not in {*ignored, *self.written, *other.written}]

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def evaluated_env(config: dict[str, Any]) -> dict[str, Any]:
    """The `env` section as the run's score sees it. With evaluation off, the score is of the training episodes."""
    env = dict(config["env"])
    overlay = env.pop("eval_kwargs", None)
    if overlay and config["trainer"]["eval_episodes"]:
        env["kwargs"] = merged(env.get("kwargs") or {}, overlay)
    return env


def evaluation_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The flat keys that decide what a score means, less those at their defaults."""
    trainer, env = config["trainer"], evaluated_env(config)
    settings = {".".join(map(str, path)): value for path, value in walk(_nulls_as_text(env), ("env",))}
    settings = {key: value for key, value in settings.items() if key.removeprefix("env.") not in _AGENTS_KEYS}
    names = ["eval_episodes", "timeout_reward"]
    if trainer["eval_episodes"]:
        names += ["eval_envs", "eval_max_steps", "eval_stochastic", "eval_opponent", "verdict_steps"]
    elif trainer["opponent"] != "self":
        names += ["opponent"]
    settings |= {f"trainer.{name}": trainer[name] for name in names if trainer.get(name) is not None}
    if saved_opponent(config):
        # Its weights tell it from another, wherever its folder is.
        settings[OPPONENT] = "a saved policy"
    # An env builder of a user's own may take no id, so only a null id means that there is no env.
    if not (env.get("id", "") is not None and (trainer["total_steps"] != 0 or trainer["eval_episodes"])):
        settings["data.hash"] = config["data"].get("hash")
    return {key: value for key, value in settings.items() if _DEFAULTS.get(key, ...) != value}


def saved_opponent(config: dict[str, Any]) -> str | None:
    name = config["trainer"]["eval_opponent"]
    return None if name in _BUILT_IN_OPPONENTS or not config["trainer"]["eval_episodes"] else str(name)


def targets_in(node: Any) -> list[str]:
    """The classes, functions and env ids that a config names."""
    return [text for key, text in texts_in(node) if key in ("_target_", "id")]


def module_of(target: str) -> str:
    return target.partition(":")[0] if ":" in target else target.rpartition(".")[0]


def listing(names: list[str]) -> str:
    """The subject and verb of a sentence about a change."""
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"{', '.join(names[:3])}{more} {'has' if len(names) == 1 else 'have'} changed"


def _nulls_as_text(node: Any, is_argument: bool = False) -> Any:
    """An argument that is null may differ from one that is left out."""
    if isinstance(node, dict):
        return {
            key: _nulls_as_text(value, is_argument or (key == "kwargs" and value is not None))
            for key, value in node.items()
        }
    return "null" if node is None and is_argument else node


def _differ(ours: dict[str, Any], theirs: dict[str, Any], key: str) -> bool:
    """As JSON too, in which NaN equals itself and every key is text."""
    values = ours.get(key), theirs.get(key)
    return values[0] != values[1] and json.dumps(values[0], default=str) != json.dumps(values[1], default=str)
