"""What SAC, TD3 and CrossQ share: twin critics, and an actor that may learn less often than they do."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from gymnasium.spaces import flatdim
from torch import Tensor

from rltrain.learning.agent import Agent, Hyper, Metrics, State, Update, UpdateFunction
from rltrain.learning.losses import td_loss, weighted_mean
from rltrain.learning.optimizers import initial_state, optimize
from rltrain.networks.control_heads import TwinCritics, actor_network
from rltrain.networks.functional import Network, TrainableNetwork
from rltrain.networks.noise import Noise
from rltrain.specs.batch import TransitionBatch
from rltrain.utils.settings import Count, Repeats


@dataclass(kw_only=True, eq=False)
class ActorCritic(Agent):
    action_kinds = ("bounded",)
    outputs_per_action: ClassVar[int]
    renormalizes: ClassVar[bool] = False
    adam_beta_1: ClassVar[float] = 0.9

    critic_hidden: Sequence[Count] | None
    actor_every_updates: Repeats
    huber: bool

    @abstractmethod
    def values_and_targets(
        self, critics: TrainableNetwork, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper
    ) -> tuple[Tensor, Tensor]:
        """Both critics' values, [B, 2], and their common target, [B, 1]."""

    @abstractmethod
    def update_actor(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> tuple[State, Metrics]:
        """Importance weights correct the critics' targets, and so play no part here."""

    def build(self) -> State:
        space, actions = self.observation_space, flatdim(self.action_space)
        self.actor = Network(actor_network(self.network, space, actions * self.outputs_per_action, self.renormalizes))
        self.critics = Network(TwinCritics(self.network, space, actions, self.critic_hidden, self.renormalizes))
        return initial_state(actor=self.actor, critics=self.critics)

    def update_cycle(self) -> Sequence[UpdateFunction]:
        return [self.update_critics] * (self.actor_every_updates - 1) + [self.update]

    def update(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> Update:
        state, td_errors, metrics = self.update_critics(state, batch, noise, hyper)
        state, actor_metrics = self.update_actor(state, batch, noise, hyper)
        return state, td_errors, metrics | actor_metrics

    def update_critics(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> Update:
        critics = self.critics.trainable(state["critics"])
        values, targets = self.values_and_targets(critics, state, batch, noise, hyper)
        loss = 2 * weighted_mean(td_loss(values, targets, self.huber), batch.weights)
        state, norm = optimize("critics", loss, critics, state, hyper, beta_1=self.adam_beta_1)
        metrics = {"loss/critic": loss, "agent/q_mean": values.mean(), "agent/grad_norm": norm}
        return state, (targets - values).abs().amax(1, keepdim=True), metrics
