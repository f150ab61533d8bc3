"""Twin delayed DDPG (Fujimoto et al. 2018)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rltrain.agents.actor_critic import ActorCritic
from rltrain.learning.agent import Hyper, Metrics, State
from rltrain.learning.optimizers import optimize
from rltrain.networks.functional import TrainableNetwork, blend
from rltrain.networks.noise import Noise
from rltrain.specs.batch import TransitionBatch
from rltrain.utils.settings import NonNegative, Rate
from rltrain.utils.trees import Tree


@dataclass(kw_only=True, eq=False)
class TD3(ActorCritic):
    outputs_per_action = 1
    traced_settings = ("target_rate", "exploration_noise", "target_noise", "target_noise_clip")

    target_rate: Rate
    exploration_noise: NonNegative
    target_noise: NonNegative
    target_noise_clip: NonNegative

    def build(self) -> State:
        state = super().build()
        return state | {"target_actor": self.actor.initial_weights(), "target_critics": self.critics.initial_weights()}

    def act(self, state: State, observations: Tree, masks: Tensor | None, noise: Noise | None, hyper: Hyper) -> Tensor:
        actions: Tensor = self.actor(state["actor"], observations).tanh()
        return (actions + hyper["exploration_noise"] * noise.normal(*actions.shape)).clamp(-1, 1) if noise else actions

    def values_and_targets(
        self, critics: TrainableNetwork, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper
    ) -> tuple[Tensor, Tensor]:
        limit = hyper["target_noise_clip"]
        smoothing = torch.clamp(hyper["target_noise"] * noise.normal(*batch.actions.shape), -limit, limit)
        next_actions = (self.actor(state["target_actor"], batch.next_states).tanh() + smoothing).clamp(-1, 1)
        next_values = self.critics(state["target_critics"], batch.next_states, next_actions).amin(1, keepdim=True)
        return critics(batch.states, batch.actions), batch.rewards + batch.discounts * next_values

    def update_actor(self, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper) -> tuple[State, Metrics]:
        actor = self.actor.trainable(state["actor"])
        loss = -self.critics(state["critics"], batch.states, actor(batch.states).tanh(), 1).mean()
        state, _ = optimize("actor", loss, actor, state, hyper, beta_1=self.adam_beta_1)
        for name in ("actor", "critics"):
            state[f"target_{name}"] = blend(state[f"target_{name}"], state[name], hyper["target_rate"])
        return state, {"loss/actor": loss}
