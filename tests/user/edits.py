"""A researcher's edits."""

from dataclasses import dataclass

import torch

from rltrain.agents import DQN


@dataclass(kw_only=True, eq=False)
class OwnOptimizer(DQN):
    def build(self):
        self.bonus = torch.zeros(1, requires_grad=True)
        self.optimizer = torch.optim.Adam([self.bonus], lr=0.1)
        return super().build()

    def update(self, state, batch, noise, hyper):
        self.optimizer.zero_grad()
        (self.bonus - batch.rewards).square().mean().backward()
        self.optimizer.step()
        batch.rewards = batch.rewards + self.bonus.detach()
        return super().update(state, batch, noise, hyper)
