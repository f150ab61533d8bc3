"""One file for each algorithm. A user's agent subclasses one of these."""

from rltrain.agents.auto import Auto
from rltrain.agents.bc import BC
from rltrain.agents.crossq import CrossQ
from rltrain.agents.dqn import DQN
from rltrain.agents.iql import IQL
from rltrain.agents.iqn import IQN
from rltrain.agents.ppo import PPO
from rltrain.agents.rainbow import Rainbow
from rltrain.agents.sac import SAC
from rltrain.agents.td3 import TD3
from rltrain.learning.agent import Agent

__all__ = ["BC", "DQN", "IQL", "IQN", "PPO", "SAC", "TD3", "Agent", "Auto", "CrossQ", "Rainbow"]
