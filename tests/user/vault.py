"""An env, a wrapper and a logger that each take a password, and are careless with it."""

import logging

import gymnasium as gym
from toys import Toy

RECEIVED = []


class Vault(Toy):
    def __init__(self, login, fails=None):
        super().__init__()
        self.token, self.fails = login["token"], fails
        note("env", self.token)
        logging.getLogger("vault").info("logging in with %s", self.token)
        if fails == "init":
            raise PermissionError(f"the plant refused {repr(self.token)[1:-1]}")

    def pay(self, action):
        if self.fails == "step":
            raise PermissionError(f"the plant refused {self.token}")
        return float(action)

    def state_dict(self):
        return {"url": f"plant://{self.token}@host"}

    def load_state_dict(self, state):
        assert state == self.state_dict()


class Gateway(gym.Wrapper):
    def __init__(self, env, port: int, token: str):
        super().__init__(env)
        note("wrapper", port, token)


class Uplink:
    def __init__(self, token):
        note("logger", token)

    def log(self, step, scalars):
        pass


def note(*arguments):
    if arguments not in RECEIVED:
        RECEIVED.append(arguments)
