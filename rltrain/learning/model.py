"""An agent with its state, and the steps that take raw observations and rewards to it."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rltrain.backends.torch_settings import own_torch_settings
from rltrain.learning.agent import Agent, Hyper, State, Update, UpdateFunction
from rltrain.learning.distributions import allow_an_action
from rltrain.learning.layouts import Layouts, check_fits, networks_of
from rltrain.learning.optimizers import OptimizerSettings, TorchOptimizer
from rltrain.learning.python_state import python_state
from rltrain.learning.recall import Recall
from rltrain.networks.encoders import Encoder, EncoderFactory, can_be_split
from rltrain.networks.inputs import Inputs
from rltrain.networks.memory import Memory
from rltrain.networks.noise import Noise
from rltrain.networks.normalizer import Normalizer
from rltrain.networks.revision import LATEST_REVISION, building
from rltrain.specs.batch import TransitionBatch
from rltrain.specs.spaces import EnvSpec, Space
from rltrain.utils.trees import Tree, assign, leaves, tree_map, walk

Batch = TypeVar("Batch", bound=TransitionBatch)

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
    ) -> None:
        self.spec, self.has_masks, self.normalizer, self.device = spec, has_masks, normalizer, device
        self.revision = revision
        self._inputs = Inputs(spec.observation_space, device)
        self.eager_reason: str | None = None
        self.encoders: list[nn.Module] = []

        def encoder(space: Space) -> nn.Module:
            self.encoders.append(network(space))
            return self.encoders[-1]

        spaces = {"observation_space": self._inputs.space, "action_space": spec.agent_action_space}
        self.recall: Recall | None = None
        with building(revision):
            if has_memory:
                first = encoder(self._inputs.space)
                memory = Memory(first, self._inputs.space, spec.actions.layout)
                heads = first.like if can_be_split(first) else functools.partial(Encoder, hidden=[128], layer_norm=True)
                self.agent = build_agent(network=heads, **spaces | {"observation_space": memory.feature_space})
                self.recall = Recall(memory, self.agent)
            else:
                self.agent = build_agent(network=encoder, **spaces)
            initial = self.agent.build() | (self.recall.initial_state() if self.recall else {})
            statistics = normalizer.initial_state(spec.observation_space)
        self._layouts = Layouts(self.agent, initial)
        self.learned: State = tree_map(lambda tensor: tensor.to(device, copy=True), initial)
        self.state: State = self.learned | {"normalizer": statistics}

    def act(self, state: State, observations: Tree, masks: Tensor | None, noise: Noise | None, hyper: Hyper) -> Tensor:
        return self.agent.act(state, self._prepare(state, observations), masks, noise, hyper)

    def act_with_memory(
        self,
        state: State,
        observations: Tree,
        masks: Tensor | None,
        noise: Noise | None,
        hyper: Hyper,
        memories: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The actions, and the memories for the next step."""
        assert self.recall
        return self.recall.act(state, self._prepare(state, observations), masks, noise, hyper, memories)

    def update(
        self, function: UpdateFunction, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper
    ) -> Update:
        """`function` is one of the agent's cycle."""
        batch = self.prepare_batch(state, batch)
        return (
            self.recall.update(function, state, batch, noise, hyper)
            if self.recall
            else function(state, batch, noise, hyper)
        )

    def assess(self, state: State, batch: TransitionBatch) -> dict[str, Tensor]:
        """Of an on-policy agent."""
        batch = self.prepare_batch(state, batch)
        agent: Any = self.agent
        assessed: dict[str, Tensor] = agent.assess(
            state, self.recall.with_features(state, batch) if self.recall else batch
        )
        return assessed

    def prepare_batch(self, state: State, batch: Batch) -> Batch:
        # A time limit may leave a state with no legal action, and so with no value to bootstrap from.
        discounts = batch.discounts
        if batch.next_masks is not None:
            discounts = discounts * allow_an_action(self.spec.actions.layout, batch.next_masks)
        if sequences := batch.sequences:
            shape = sequences["memories"].shape[:2]
            prepared = self._prepare(state, tree_map(lambda part: part.flatten(0, 1), sequences["states"]))
            sequences = sequences | {"states": tree_map(lambda part: part.unflatten(0, shape), prepared)}
        return dataclasses.replace(
            batch,
            discounts=discounts,
            sequences=sequences,
            states=self._prepare(state, batch.states),
            next_states=self._prepare(state, batch.next_states),
            rewards=self.normalizer.scale_rewards(state["normalizer"], batch.rewards),
        )

    def arrays(self, optimizers: bool = True) -> dict[str, Any]:
        """The state, with each layer's weights under its name."""
        chosen = self.state if optimizers else without_optimizers(self.state)
        arrays: dict[str, Any] = self._layouts.named(tree_map(lambda tensor: tensor.numpy(force=True), chosen))
        return arrays

    def load(self, arrays: dict[str, Any]) -> bool:
        """Overwrites the entries that `arrays` has, by name. Raises `ValueError` if they do not fit.

        Returns whether the layers were saved in the order that they have here.
        """
        tensors = {name: self.state.get(name) for name in arrays}
        staged = tree_map(lambda tensor: tensor.numpy(force=True).copy(), tensors)
        own, saved = self._layouts.named(staged), self._layouts.named(arrays)
        check_fits(saved, own)
        assign(own, saved)
        tree_map(lambda tensor, array: tensor.copy_(torch.from_numpy(array)), tensors, staged)
        return [path for path, _ in walk(own)] == [path for path, _ in walk(saved)]

    def sha256(self) -> str:
        hasher = hashlib.sha256()
        for array in leaves(self.arrays(optimizers=False)):
            hasher.update(array.tobytes())
        return hasher.hexdigest()

    def python_state(self) -> dict[str, str]:
        owners = [owner for owner in self.python_objects() if owner is not self.normalizer]
        owners += [network.optimizer for network in networks_of(self.agent)]
        return python_state([*owners, *(part for optimizer in self.torch_optimizers() for part in optimizer.parts)])

    def python_objects(self) -> list[Any]:
        """The agent, every module, and a user's own normaliser."""
        roots = [*self.encoders, *(network.module for network in networks_of(self.agent))]
        normalizers = [] if type(self.normalizer) is Normalizer else [self.normalizer]
        return [self.agent, *normalizers, *dict.fromkeys(module for root in roots for module in root.modules())]

    def use_optimizer(self, settings: OptimizerSettings) -> None:
        if type(self.agent).lr_factor is Agent.lr_factor:
            vars(self.agent)["lr_factor"] = settings.lr_factor
        schedule_alone = OptimizerSettings(schedule=settings.schedule, warmup_updates=settings.warmup_updates)
        for network in networks_of(self.agent):
            if network.optimizer and settings != schedule_alone:
                log.warning(
                    "%s sets a network's optimizer itself, so `optimizer` does not apply to that one.",
                    type(self.agent).__name__,
                )
            network.optimizer = network.optimizer or settings.build(network, self.device)
        if self.torch_optimizers():
            self.eager_reason = (
                f"The optimizer {settings.kind.__name__} keeps its state in Python. For full speed, use optimizer=adam, "
                "adamw, rmsprop or sgd, with the keys that those have."
            )

    def torch_optimizers(self) -> list[TorchOptimizer]:
        """These keep their state outside `state`."""
        optimizers = (network.optimizer for network in networks_of(self.agent))
        return [optimizer for optimizer in optimizers if isinstance(optimizer, TorchOptimizer)]

    def is_finite(self) -> bool:
        # Buffers are left out: a user's may hold infinity on purpose, as an attention mask does.
        return all(bool(tensor.isfinite().all()) for path, tensor in walk(self.state) if "buffers" not in path)

    def _prepare(self, state: State, observations: Tree) -> Tree:
        return self._inputs(self.normalizer.scale_observations(state["normalizer"], observations))


def without_optimizers(state: State) -> State:
    return {name: part for name, part in state.items() if not name.endswith("optimizer")}
