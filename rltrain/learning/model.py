"""An agent with its state, its normaliser and any memory or history, as functions of raw observations and rewards."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import gymnasium
import torch
from torch import Tensor, nn

from rltrain.backends.torch_settings import own_torch_settings
from rltrain.inspection.digests import state_digests
from rltrain.learning import recurrent
from rltrain.learning.action_window import ActionWindow
from rltrain.learning.agent import Agent, Hyper, LearningRateSchedule, State, Update, UpdateFunction
from rltrain.learning.distributions import allow_an_action
from rltrain.learning.layouts import Layouts, check_fits, networks_of
from rltrain.learning.optimizers import OptimizerSettings, TorchOptimizer, initial_state
from rltrain.networks.encoders import LATEST_REVISION, Encoder, EncoderFactory, building, can_be_split
from rltrain.networks.functional import Network
from rltrain.networks.history import History
from rltrain.networks.inputs import Inputs, bytes_as_measurements
from rltrain.networks.memory import STATE_SIZE, Memory, next_memories
from rltrain.networks.noise import Noise
from rltrain.networks.normalizer import Normalizer
from rltrain.specs.action_limit import ActionLimit
from rltrain.specs.batch import MEMORIES, NEXT_MEMORIES, TransitionBatch
from rltrain.specs.spaces import EnvSpec, Space
from rltrain.utils.trees import Tree, assign, leaves, tree_map, walk
from rltrain.utils.users_code import HOOKS

Batch = TypeVar("Batch", bound=TransitionBatch)

_AFTER_OWN_ENCODER = functools.partial(Encoder, hidden=[128], layer_norm=True)
_SAVED_BY_TORCH = {"state", "param_groups", "defaults", *vars(nn.Module())}

log = logging.getLogger(__name__)


class Model:
    """`state` keeps the same tensors for life, because compiled programs are bound to them.

    Updates change its `learned` part, which is on the device. The host keeps the normaliser's statistics.
    """

    @own_torch_settings()
    def __init__(
        self,
        spec: EnvSpec,
        has_masks: bool,
        build_agent: Callable[..., Agent],
        network: EncoderFactory,
        normalizer: Normalizer,
        device: torch.device,
        has_memory: bool = False,
        revision: int = LATEST_REVISION,
        history: History | None = None,
        action_limit: ActionLimit | None = None,
    ) -> None:
        """An `action_limit` needs a memory or a history, whose carry has the previous action."""
        self.spec, self.has_masks, self.normalizer, self.device = spec, has_masks, normalizer, device
        self.revision, self.history = revision, history
        observed = self._as_normalised(history.space if history else self._input_space())
        self._inputs = Inputs(observed, device)
        self.eager_reason: str | None = None
        self.encoders: list[nn.Module] = []

        def encoder(space: Space) -> nn.Module:
            self.encoders.append(network(space))
            return self.encoders[-1]

        agent_network: EncoderFactory = encoder
        space, self.memory, self.memory_size = self._inputs.space, None, history.size if history else 0
        with building(revision):
            if has_memory:
                first = encoder(space)
                memory = Memory(first, space, spec.actions.layout)
                self.memory, self.memory_size, space = Network(memory), memory.size, memory.feature_space
                agent_network = first.like if can_be_split(first) else _AFTER_OWN_ENCODER
            self.agent = build_agent(
                network=agent_network, observation_space=space, action_space=spec.agent_action_space
            )
            initial = self.agent.build() | (initial_state(memory=self.memory) if self.memory else {})
            normalizer.marks_wild_readings = self.agent.reads_wild_marks
            statistics = normalizer.initial_state(observed)
        self.action_columns = history.action_columns if history else slice(STATE_SIZE, -1)
        """Where a carry has the previous action."""
        self.window = action_limit and ActionWindow(action_limit, self.action_columns, self.agent.is_on_policy)
        self.networks = ([self.memory] if self.memory else []) + networks_of(self.agent)
        self._layouts = Layouts(self.networks, initial)
        self.learned: State = tree_map(lambda tensor: tensor.to(device, copy=True), initial)
        self.state: State = self.learned | {"normalizer": statistics}
        self._hyper_key, self._hyper = tuple[float, ...](), dict[str, float]()

    def hyperparameters(self, progress: float, updates: int) -> dict[str, float]:
        """The agent's, not to be changed. The last are kept, since a round's acting reuses those of an update."""
        if (key := (progress, updates, self.agent.gamma)) != self._hyper_key:
            self._hyper_key, self._hyper = key, {**self.agent.hyperparameters(progress, updates)}
        return self._hyper

    def act(
        self, state: State, observations: Tree, masks: Tree, noise: Noise | None, hyper: Hyper, carry: Tree = None
    ) -> tuple[Tensor, Tensor | None]:
        """The actions, and the carry for the next step. Without a memory or a history, the carry is `None`."""
        if self.history:
            inputs = self._prepare(state, observations, carry)
            actions = self.limited(self.agent.act(state, inputs, masks, noise, hyper), carry)
            return actions, self.history.next_carry(observations, actions, carry)
        observations = self._prepare(state, observations)
        if not self.memory:
            return self.agent.act(state, observations, masks, noise, hyper), None
        features = self.memory(state["memory"], observations, carry)
        actions = self.limited(self.agent.act(state, features, masks, noise, hyper), carry)
        return actions, next_memories(features, actions, carry)

    def limited(self, chosen: Tensor, carry: Tree) -> Tensor:
        """The actions to take for those that an agent chose. They differ only under `env.max_action_change`."""
        return self.window.taken(chosen, carry) if self.window else chosen

    def update(self, function: UpdateFunction, state: State, batch: Batch, noise: Noise, hyper: Hyper) -> Update:
        """`function` is one of the agent's `update_cycle`."""
        batch = self.prepare_batch(state, batch)
        if not self.memory:
            return function(state, batch, noise, hyper)
        return recurrent.update(self.memory, self.agent, lambda s, b: function(s, b, noise, hyper), state, batch, hyper)

    def assess(self, state: State, batch: TransitionBatch) -> Tree:
        """The columns that an on-policy agent adds to a rollout."""
        agent: Any = self.agent
        batch = self.prepare_batch(state, batch)
        return agent.assess(state, recurrent.unroll(self.memory, state, batch) if self.memory else batch)

    def prepare_batch(self, state: State, batch: Batch) -> Batch:
        # A time limit may leave a state with no legal action, and so with no value to bootstrap from.
        discounts = batch.discounts
        if batch.next_masks is not None:
            discounts = discounts * allow_an_action(self.spec.actions.layout, batch.next_masks)
        if sequences := batch.sequences:
            shape = sequences["memories"].shape[:2]
            prepared = self._prepare(state, tree_map(lambda part: part.flatten(0, 1), sequences["states"]))
            sequences = sequences | {"states": tree_map(lambda part: part.unflatten(0, shape), prepared)}
        carries = batch.extras or {}
        if self.window:
            carry = sequences[MEMORIES].flatten(0, 1)[sequences["steps"]] if sequences else carries[MEMORIES]
            batch = dataclasses.replace(batch, actions=self.window.chosen(batch.actions, carry))
        return dataclasses.replace(
            batch,
            discounts=discounts,
            sequences=sequences,
            states=self._prepare(state, batch.states, carries.get(MEMORIES)),
            next_states=self._prepare(state, batch.next_states, carries.get(NEXT_MEMORIES)),
            rewards=self.normalizer.scale_rewards(state["normalizer"], batch.rewards),
        )

    def arrays(self, optimizers: bool = True) -> dict[str, Any]:
        """The state, with each layer's weights under its name."""
        return self.named(self.state if optimizers else without_optimizers(self.state))

    def named(self, state: State) -> dict[str, Any]:
        """As `arrays`, for a copy of some of the state's entries."""
        return dict(self._layouts.named(tree_map(lambda tensor: tensor.numpy(force=True), state)))

    def load(self, arrays: dict[str, Any], copy: State | None = None) -> bool:
        """Overwrites the entries that `arrays` has, by name, in the state or in a `copy`. Raises `ValueError` if they do not fit.

        Returns whether the layers were saved in the order that they have here.
        """
        tensors = {name: (copy or self.state).get(name) for name in arrays}
        staged = tree_map(lambda tensor: tensor.numpy(force=True).copy(), tensors)
        own, saved = self._layouts.named(staged), self._layouts.named(arrays)
        check_fits(saved, own)
        assign(own, saved)
        tree_map(lambda tensor, array: tensor.copy_(torch.from_numpy(array)), tensors, staged)
        return [path for path, _ in walk(own)] == [path for path, _ in walk(saved)]

    def sha256(self) -> str:
        return hashlib.sha256(b"".join(array.tobytes() for array in leaves(self.arrays(optimizers=False)))).hexdigest()

    def python_state(self) -> dict[str, str]:
        """Digests of what a user's agent, modules, hooks and optimizers keep outside `state`, and so unsaved."""
        owners = [owner for owner in self.python_objects() if owner is not self.normalizer]
        owners += [network.optimizer for network in self.networks]
        owners += [part for optimizer in self.torch_optimizers() for part in optimizer.parts]
        torchs = [owner for owner in owners if isinstance(owner, nn.Module | torch.optim.Optimizer)]
        others = [owner for owner in owners if not isinstance(owner, nn.Module | torch.optim.Optimizer)]
        others += [hook for owner in torchs for name in HOOKS for hook in getattr(owner, name, {}).values()]
        known = set(map(id, owners))

        def is_saved(value: Any) -> bool:
            return id(value) in known or isinstance(value, Network | gymnasium.Space)

        return state_digests(torchs, _SAVED_BY_TORCH, is_saved) | state_digests(others, skips=is_saved)

    def python_objects(self) -> list[Any]:
        """The agent, every module, and a user's own normaliser."""
        roots = [*self.encoders, *(network.module for network in self.networks)]
        normalizers = [] if type(self.normalizer) is Normalizer else [self.normalizer]
        return [self.agent, *normalizers, *dict.fromkeys(module for root in roots for module in root.modules())]

    def use_optimizer(self, settings: OptimizerSettings) -> None:
        self.agent.use_lr_schedule(LearningRateSchedule(settings.schedule, settings.warmup_updates))
        schedule_alone = OptimizerSettings(schedule=settings.schedule, warmup_updates=settings.warmup_updates)
        for network in self.networks:
            if network.optimizer and settings != schedule_alone:
                name = type(self.agent).__name__
                log.warning("%s sets a network's optimizer itself, so `optimizer` does not apply to that one.", name)
            network.optimizer = network.optimizer or settings.build(network, self.device)
        if self.torch_optimizers():
            self.eager_reason = (
                f"The optimizer {settings.kind.__name__} keeps its state in Python. For full speed, use optimizer=adam, "
                "adamw, rmsprop or sgd, with the keys that those have."
            )

    def torch_optimizers(self) -> list[TorchOptimizer]:
        """These keep their state outside `state`."""
        return [network.optimizer for network in self.networks if isinstance(network.optimizer, TorchOptimizer)]

    def is_finite(self) -> bool:
        # Buffers are left out: a user's may hold infinity on purpose, as an attention mask does.
        return all(bool(tensor.isfinite().all()) for path, tensor in walk(self.state) if "buffers" not in path)

    def _input_space(self) -> Space:
        return self.spec.observation_space

    def _as_normalised(self, space: Space) -> Space:
        return bytes_as_measurements(space) if self.normalizer.observations and self.revision > 1 else space

    def _prepare(self, state: State, observations: Tree, carry: Tree = None) -> Tree:
        if self.history:
            observations = self.history.extend(observations, carry)
        return self._inputs(self.normalizer.scale_observations(state["normalizer"], observations))


def without_optimizers(state: State) -> State:
    return {name: part for name, part in state.items() if not name.endswith("optimizer")}
