"""Gives an agent a memory. The agent sees features in place of observations, and its own code stays as it is."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rltrain.learning.adam import initial_moments, minimize
from rltrain.learning.agent import Agent, Hyper, State, Update, UpdateFunction
from rltrain.networks.functional import Network, Upstream
from rltrain.networks.memory import Memory, next_memories
from rltrain.networks.noise import Noise
from rltrain.specs.batch import TransitionBatch
from rltrain.utils.trees import Tree


class Recall:
    """The memory learns from one of the agent's losses: that of the network which `Agent.memory_teacher` names."""

    def __init__(self, memory: Memory, agent: Agent) -> None:
        self.network, self.size, self._agent = Network(memory), memory.size, agent
        # There it gets its layers' names, and the config's optimizer.
        vars(agent)["memory_network"] = self.network

    def initial_state(self) -> State:
        weights = self.network.initial_weights()
        return {"memory": weights, "memory_optimizer": initial_moments(weights["params"])}

    def act(
        self,
        state: State,
        observations: Tree,
        masks: Tensor | None,
        noise: Noise | None,
        hyper: Hyper,
        memories: Tensor,
    ) -> tuple[Tensor, Tensor]:
        features = self.network(state["memory"], observations, memories)
        actions = self._agent.act(state, features, masks, noise, hyper)
        return actions, next_memories(features, actions, memories)

    def with_features(
        self, state: State, batch: TransitionBatch, unroll: Callable[..., Any] | None = None
    ) -> TransitionBatch:
        """Unrolls the batch's sequences, and takes one more step to each transition's next state."""
        sequences = batch.sequences
        arguments = (sequences["states"], sequences["memories"], True)
        features = (unroll(*arguments) if unroll else self.network(state["memory"], *arguments)).flatten(0, 1)
        last, memories = sequences["last_steps"], sequences["memories"].flatten(0, 1)
        before_next = next_memories(features.detach()[last], sequences["last_actions"], memories[last])
        next_features = self.network(state["memory"], batch.next_states, before_next)
        return dataclasses.replace(
            batch, states=features.index_select(0, sequences["steps"]), next_states=next_features
        )

    def update(
        self, function: UpdateFunction, state: State, batch: TransitionBatch, noise: Noise, hyper: Hyper
    ) -> Update:
        # An on-policy agent must learn under the policy that acted, so with no dropout.
        memory = self.network.trainable(state["memory"], training_mode=not self._agent.is_on_policy)
        batch = self.with_features(state, batch, memory)
        teacher: Network = getattr(self._agent, self._agent.memory_teacher or "")
        teacher.upstream = upstream = Upstream(batch.states.detach().requires_grad_())
        try:
            learned, td_errors, metrics = function(
                state, dataclasses.replace(batch, states=upstream.features), noise, hyper
            )
        finally:
            teacher.upstream = None
        if upstream.gradient is None:
            return learned, td_errors, metrics
        hyper = hyper | {"lr": hyper["lr"] * self._agent.memory_lr_factor}
        weights, moments, norm = minimize(
            torch.sum(batch.states * upstream.gradient), memory, state["memory_optimizer"], hyper
        )
        if self._agent.is_on_policy and weights["buffers"]:
            statistics = self.network.trainable(state["memory"])
            statistics(batch.sequences["states"], batch.sequences["memories"], True)
            weights["buffers"] = statistics.buffers
        return (
            learned | {"memory": weights, "memory_optimizer": moments},
            td_errors,
            metrics | {"agent/memory_grad_norm": norm},
        )
