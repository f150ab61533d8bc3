"""DQN (Mnih et al. 2015), with double Q and a dueling head as switches."""

from dataclasses import dataclass

from torch import Tensor

from rltrain.agents.q_learning import QLearning
from rltrain.learning.agent import Hyper, Metrics, State
from rltrain.learning.losses import td_loss
from rltrain.networks.functional import TrainableNetwork, Weights
from rltrain.networks.noise import Noise
from rltrain.specs.batch import TransitionBatch
from rltrain.utils.trees import Tree


@dataclass(kw_only=True, eq=False)
class DQN(QLearning):
    huber: bool

    def q_values(self, weights: Weights, observations: Tree, masks: Tensor | None, noise: Noise | None) -> Tensor:
        values: Tensor = self.q(weights, observations, masks, noise).squeeze(2)
        return values

    def losses(
        self, online: TrainableNetwork, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper
    ) -> tuple[Tensor, Tensor, Metrics]:
        next_values = self.q_values(state["target"], batch.next_states, batch.next_masks, noise)
        next_actions = self.next_actions(state, batch, next_values, noise)
        targets = batch.rewards + batch.discounts * next_values.gather(1, next_actions)
        values = online(batch.states, batch.masks, noise).squeeze(2).gather(1, batch.actions)
        return td_loss(values, targets, self.huber), targets - values, {"agent/q_mean": values.mean()}
