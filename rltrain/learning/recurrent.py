"""Makes a feed-forward agent recurrent. The agent sees a GRU's features in place of observations.

The recurrent state is an argument and a result of `act`, as the carry is in DreamerV3's `policy(carry, obs)`.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from rltrain.learning.agent import Agent, Hyper, State, Update
from rltrain.learning.optimizers import optimize
from rltrain.networks.functional import FEATURE_GRADIENT, FEATURES, Network
from rltrain.networks.memory import next_memories
from rltrain.specs.batch import TransitionBatch
from rltrain.utils.errors import RltrainError
from rltrain.utils.trees import Tree

_Step = Callable[[State, TransitionBatch], Update]


def unroll(memory: Network, state: State, batch: TransitionBatch, run: Callable[..., Tensor] | None = None) -> Tree:
    """The batch with features for states. `run` is the memory in its trainable form, if gradients are needed."""
    sequences = batch.sequences
    inputs = (sequences["states"], sequences["memories"], True)
    features = (run(*inputs) if run else memory(state["memory"], *inputs)).flatten(0, 1)
    # A next state may be an episode's final observation, which is in no sequence. So it takes one more GRU step.
    last, memories = sequences["last_steps"], sequences["memories"].flatten(0, 1)
    before_next = next_memories(features.detach()[last], sequences["last_actions"], memories[last])
    next_features = memory(state["memory"], batch.next_states, before_next)
    return replace(batch, states=features.index_select(0, sequences["steps"]), next_states=next_features)


def update(memory: Network, agent: Agent, step: _Step, state: State, batch: Tree, hyper: Hyper) -> Update:
    """`step(state, batch)`, and then backpropagation through time from the losses of the agent's `memory_losses`.

    The features go in with those networks' weights, and `minimize` returns their gradient with the new weights.
    """
    # An on-policy agent must learn under the policy that acted, so without dropout or batch statistics.
    trainable = memory.trainable(state["memory"], training_mode=not agent.is_on_policy)
    batch = unroll(memory, state, batch, trainable)
    features, names = batch.states.detach().requires_grad_(), agent.memory_losses or ()
    given = state | {name: state[name] | {FEATURES: features} for name in names}
    learned, td_errors, metrics = step(given, replace(batch, states=features))

    stepped = [learned[name] for name in names if (state | learned)[name]["params"] is not state[name]["params"]]
    gradients = [weights[FEATURE_GRADIENT] for weights in stepped if FEATURE_GRADIENT in weights]
    if len(gradients) < len(stepped):
        raise RltrainError(
            f"With network.memory, the agent's update must return {' and '.join(names)} with every key that `minimize` "
            "gave them, since the memory's gradient is one. Change weights with `weights | {...}`."
        )
    learned = state | {name: _without_features(part) for name, part in learned.items()}
    if not gradients:
        return learned, td_errors, metrics
    loss = torch.sum(batch.states * sum(gradients[1:], gradients[0]))
    learned, norm = optimize("memory", loss, trainable, learned, hyper | {"lr": hyper["lr"] * agent.memory_lr_factor})
    if agent.is_on_policy:
        inputs = (batch.sequences["states"], batch.sequences["memories"], True)
        learned["memory"]["buffers"] = memory.updated_buffers(state["memory"], *inputs)
    return learned, td_errors, metrics | {"agent/memory_grad_norm": norm}


def _without_features(part: Tree) -> Tree:
    if not (isinstance(part, dict) and "params" in part):
        return part
    return {key: value for key, value in part.items() if key not in (FEATURES, FEATURE_GRADIENT)}
