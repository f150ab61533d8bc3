"""Scores a saved run."""

import contextlib
import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from rltrain.backends.executor import Executor
from rltrain.config.components import thawed
from rltrain.config.parsing import opponent_name, parse_env
from rltrain.config.schema import Config
from rltrain.config.secrets import revealed, warn_of_changed_variables
from rltrain.policy.loading import read_policy
from rltrain.policy.models import limits_of, restore_model
from rltrain.run.baselines import build_baseline, is_random
from rltrain.run.comparison import difference, play_in_turn
from rltrain.run.envs import EvaluationPlan, build_camera, step_limit
from rltrain.run.fresh_process import in_fresh_process
from rltrain.run.tracing import Tracer
from rltrain.specs.spaces import EnvSpec
from rltrain.storage.folder import RunFolder
from rltrain.storage.traces import Trace
from rltrain.training.evaluation import Evaluator, ModelPlayer, episode_quotas
from rltrain.training.played import Played
from rltrain.training.step_limit import StepLimit
from rltrain.utils.errors import SettingError
from rltrain.utils.overrides import typed_values
from rltrain.utils.trees import merged

log = logging.getLogger(__name__)

_EPISODES_IF_THE_RUN_HAD_NONE = 10
# Played in turn, each step costs a whole batch. Beyond this size, matching the last bits of a score is not worth that.
_LARGEST_PADDED_BATCH = 16


class Evaluation:
    def __init__(
        self,
        config: Config,
        policy: dict[str, Any],
        episodes: int | None,
        seed: int | None,
        stochastic: bool | None,
        only_seed: int | None = None,
    ) -> None:
        """`None` stands for the run's own setting. With `only_seed`, only the episode with that seed is reported."""
        self._only_seed = only_seed
        self.config, self.policy, self._spec = config, policy, EnvSpec.from_json(policy["spec"])
        self.episodes = (
            episodes or policy.get("verdict_episodes") or config.trainer.eval_episodes or _EPISODES_IF_THE_RUN_HAD_NONE
        )
        trained = {limit.key: limit for limit in limits_of(policy)}
        self.limits = [replace(trained.get(new.key, new), per=new.per, bound=new.bound) for new in config.limits]
        self.seed = config.seed if seed is None else seed
        self.stochastic = config.trainer.eval_stochastic if stochastic is None else stochastic

    def scores(self, baseline: str | None, traces: Mapping[str, Trace]) -> dict[str, Any]:
        """What `rltrain eval --json` prints. `traces` may hold a place for the steps of "policy" and of "baseline"."""
        scores = self._compare(baseline, traces) if baseline else self._score(traces.get("policy"))
        scores |= {"env_steps": self.policy["env_steps"], "stochastic": self.stochastic}
        if not self.policy["env_steps"]:
            scores["updates"] = self.policy["updates"]
        if self._only_seed is not None:
            scores["replay"] = self._only_seed
        if self._spec.is_game:
            scores["opponent"] = self.config.trainer.eval_opponent
        return scores

    def video(self) -> bytes:
        """Call it last, so that its episode cannot change a score through state that envs share."""
        with contextlib.ExitStack() as cleanup:
            model = restore_model(self.policy)
            return build_camera(self.config, model, Executor("traced"), cleanup, self.seed, "--video").record()

    def _plan(self, trace: Trace | None) -> EvaluationPlan:
        torch.set_num_threads(self.config.trainer.threads)
        plan = EvaluationPlan(self.config, self.episodes, self.seed, self._spec)
        plan.only_seed, quotas = self._only_seed, episode_quotas(self.episodes, plan.num_envs)
        if trace:
            frames = self.policy["env"]["frame_stack"]
            plan.on_start = Tracer(trace, self._spec, frames, quotas, self._only_seed).attach
        return plan

    def _player(self, batch_size: int) -> ModelPlayer:
        return ModelPlayer(restore_model(self.policy), batch_size, Executor("traced"), self.seed, self.stochastic)

    def _score(self, trace: Trace | None) -> dict[str, Any]:
        plan = self._plan(trace)
        player = self._player(plan.num_envs)
        with contextlib.ExitStack() as cleanup:
            evaluator = Evaluator(plan.in_lockstep(cleanup), player.at, self.episodes, step_limit(self.config))
            evaluator.only_seed, evaluator.limits = self._only_seed, self.limits
            return evaluator.score(self.policy["progress"], warns_if_unsure=True) or {}

    def _compare(self, baseline: str, traces: Mapping[str, Trace]) -> dict[str, Any]:
        """Each plays in a process where no env has run yet, since envs may keep state in their class or their module.

        The baseline goes first, and its process ends before this one builds an env, since there may be only one.
        """
        limit = step_limit(self.config)

        def play_both() -> tuple[Played, Played]:
            job = functools.partial(self._play_baseline, baseline, limit, traces.get("baseline"))
            theirs, plan = in_fresh_process(job, f"the baseline {baseline}"), self._plan(traces.get("policy"))
            player = self._player(plan.num_envs if plan.num_envs <= _LARGEST_PADDED_BATCH else 1)
            return play_in_turn(plan, player.at(self.policy["progress"]), self.episodes, limit), theirs

        ours, theirs = limit.retrying(play_both)
        ours.judge(self.limits)
        theirs.judge(self.limits)
        gap = difference(ours, theirs, is_sampled=self.stochastic or is_random(baseline))
        if "distinct_episodes" in gap:
            (ours if ours.copies else theirs).warn_of_copies(even_if_unsure=True)
        if not ours.warn_of_cuts():
            theirs.warn_of_cuts()
        return ours.figures | {"baseline": {"name": baseline} | theirs.figures, "difference": gap}

    def _play_baseline(self, name: str, limit: StepLimit, trace: Trace | None) -> Played:
        return play_in_turn(self._plan(trace), build_baseline(name, self.config, self.seed), self.episodes, limit)


def saved_run(
    folder: RunFolder, overrides: Sequence[str], best: bool, for_evaluation: bool = False, opponent: str | None = None
) -> tuple[Config, dict[str, Any]]:
    """The run's config, with an env that its policy can act in, and that policy. It is for evaluation or for recording."""
    saved, policy = Config.from_dict(folder.config()), read_policy(folder.path, best)
    config = _with_overrides(saved, list(overrides), for_evaluation) if overrides else saved
    if opponent and not EnvSpec.from_json(policy["spec"]).is_game:
        raise SettingError("--opponent", "is unused, since this run's env is no two-player game.")
    changes: dict[str, Any] = {"trainer.eval_opponent": opponent_name(opponent or config.trainer.eval_opponent)}
    revealed(env := {"env": config.env.to_dict()})
    warn_of_changed_variables(env, folder.summary().get("provenance", {}))
    if not (saved.has_env or for_evaluation):
        raise SettingError("RUN", "it had no env, so its spaces are not an env's own. Name the env when you train.")
    if not config.has_env:
        raise SettingError("env.id", "this run had no env. Name one, as in env.id=my_env:MyEnv.")
    if not saved.has_env and config.env.frame_stack == 1:
        # Columns' names stay out of the config, where `${` would be interpolated.
        spaces = {key: value for key, value in policy["spec"].items() if not key.endswith("_names")}
        wrapper = {"_target_": "rltrain.envs.data_spaces.AsInData", "_partial_": True, "spec": spaces}
        wrappers = [*config.env.wrappers, wrapper | {"dropped_keys": config.env.drop_keys}]
        changes |= {"env.wrappers": wrappers, "env.drop_keys": []}
    if "trainer.eval_episodes" in typed_values(overrides):
        policy = policy | {"verdict_episodes": None}
    return config.updated(changes), policy


def _with_overrides(config: Config, overrides: list[str], for_evaluation: bool) -> Config:
    # It imports Hydra, which a plain evaluation does not need.
    from rltrain.config.composed import overridden

    keys = typed_values(overrides)
    if other := next((key for key in keys if not key.startswith(("env.", "trainer.eval_", "limits"))), None):
        raise SettingError(
            other, "rltrain eval and record take only env.*, trainer.eval_* and limits.* keys. See their --help."
        )
    if any(key.startswith("env.max_action_change") for key in keys):
        raise SettingError("env.max_action_change", "is part of the policy, which learned under it. Train with it.")
    if "trainer.eval_video" in keys:
        log.warning("trainer.eval_video applies only to training. To record a video, add --video F.gif.")
    if for_evaluation and any(key.startswith("env.kwargs") for key in keys):
        # What is typed wins over the run's eval_kwargs, so those are merged into its kwargs first.
        typed = [text for text in overrides if text.lstrip("+").startswith("env.eval_kwargs")]
        env = Config.from_dict(overridden(config.to_dict(), typed)).env
        if overlay := thawed(env.get("eval_kwargs")):
            kwargs = merged(thawed(env.get("kwargs") or {}), overlay)
            config = config.updated({"env.kwargs": kwargs, "env.eval_kwargs": {}})
    config = Config.from_dict(overridden(config.to_dict(), overrides))
    return replace(config, env=parse_env(config.env))
