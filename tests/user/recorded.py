"""Envs for `rltrain record`."""

import gymnasium as gym
from toys import Toy


class Guarded(Toy):
    def __init__(self, token=None):
        super().__init__()


gym.register("Made-v0", entry_point=Guarded)
gym.register("Named-v0", entry_point="recorded:Guarded")
