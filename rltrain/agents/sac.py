"""Soft actor-critic (Haarnoja et al. 2018)."""

from dataclasses import dataclass

from torch import Tensor

from rltrain.agents.soft import SoftActorCritic, actions_and_bonus
from rltrain.learning.agent import Hyper, State, Update
from rltrain.networks.functional import TrainableNetwork, blend
from rltrain.networks.noise import Noise
from rltrain.specs.batch import TransitionBatch
from rltrain.utils.settings import Rate


@dataclass(kw_only=True, eq=False)
class SAC(SoftActorCritic):
    traced_settings = ("target_rate",)

    target_rate: Rate

    def build(self) -> State:
        return super().build() | {"target_critics": self.critics.initial_weights()}

    def values_and_targets(
        self, critics: TrainableNetwork, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper
    ) -> tuple[Tensor, Tensor]:
        next_actions, bonus = actions_and_bonus(self.actor, state, batch.next_states, noise)
        next_values = self.critics(state["target_critics"], batch.next_states, next_actions).amin(1, keepdim=True)
        return critics(batch.states, batch.actions), batch.rewards + batch.discounts * (next_values + bonus)

    def update_critics(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> Update:
        state, td_errors, metrics = super().update_critics(state, batch, noise, hyper)
        target = blend(state["target_critics"], state["critics"], hyper["target_rate"])
        return state | {"target_critics": target}, td_errors, metrics
