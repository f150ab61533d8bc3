"""What an agent that is written from scratch needs. `docs/extending.md` describes each name."""

from rltrain.agents.actor_critic import ActorCritic
from rltrain.agents.q_learning import QLearning
from rltrain.learning.agent import Agent
from rltrain.learning.losses import only_legal, td_loss, weighted_mean
from rltrain.learning.optimizers import initial_moments, minimize
from rltrain.networks.encoders import feature_size
from rltrain.networks.functional import Network, blend
from rltrain.networks.noise import Noise

__all__ = [
    "ActorCritic",
    "Agent",
    "Network",
    "Noise",
    "QLearning",
    "blend",
    "feature_size",
    "initial_moments",
    "minimize",
    "only_legal",
    "td_loss",
    "weighted_mean",
]
