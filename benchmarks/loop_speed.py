"""Whole training loops on one core, beside each peer that has the algorithm, at equal sizes and equal updates.

Usage: loop_speed.py [WORKLOAD ...]
"""

import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from common import on_one_core, timed, train

ROUNDS = 3
SHARED = "tuned=none trainer.stop_at_return=null trainer.eval_every=null trainer.eval_episodes=1"
SETTINGS = {
    "DQN": "agent=dqn trainer.updates_per_step=1 agent.double=false trainer.learning_starts=100 "
    "agent.exploration_fraction=0.1 agent.final_lr_fraction=1",
    "SAC": "env=pendulum agent=sac trainer.learning_starts=100",
    "PPO": "agent=ppo sampler.steps_per_collect=32 buffer.epochs=20 network.activation=tanh "
    "normalizer.observations=false normalizer.rewards=false agent.final_lr_fraction=1",
}
# RLtools has no DQN, and its PPO takes no discrete actions.
PEERS = {name: ["stable_baselines3", "sbx"] for name in SETTINGS}
PEERS["SAC"] += ["rltools+mkl", "rltools+blas"]


class Workload(NamedTuple):
    algorithm: str
    width: int
    batch: int
    steps: int
    has_compiler: bool = True

    @property
    def overrides(self):
        sizes = f"network.hidden=[{self.width},{self.width}] trainer.batch_size={self.batch}"
        return f"{SHARED} {SETTINGS[self.algorithm]} {sizes} trainer.compile={self.has_compiler}".split()

    def run(self, **environment):
        return train(*self.overrides, f"trainer.total_steps={self.steps}", **environment)

    def seconds_a_step(self, **environment):
        """The warm-up's steps have no update, and so are not counted."""
        return self.run(**environment)["train_seconds"] / (self.steps - (0 if self.algorithm == "PPO" else 100))

    def peers_seconds_a_step(self, peer):
        # A fifth of the steps is seconds of a peer's time.
        steps = self.steps // 5
        sizes = map(str, (self.width, self.batch, steps))
        output, _ = timed([sys.executable, Path(__file__).with_name("peers.py"), peer, self.algorithm, *sizes])
        return float(output.split()[-1]) / steps


WORKLOADS = {
    "dqn-64": Workload("DQN", 64, 32, 50_000),
    "dqn-256": Workload("DQN", 256, 64, 6000),
    "dqn-64-no-compiler": Workload("DQN", 64, 32, 6000, has_compiler=False),
    "sac-64": Workload("SAC", 64, 256, 3000),
    "sac-256": Workload("SAC", 256, 256, 1000),
    "ppo": Workload("PPO", 64, 256, 51_200),
}


def main():
    on_one_core()
    for name in sys.argv[1:] or WORKLOADS:
        work = WORKLOADS[name]
        peers = PEERS[work.algorithm]
        # In turns, so that a slow minute hits all alike.
        rounds = [[work.seconds_a_step(), *map(work.peers_seconds_a_step, peers)] for _ in range(ROUNDS)]
        ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
        ratios = (
            f"{seconds / ours:.2f}x {peer} ({1 / seconds:,.0f})" for peer, seconds in zip(peers, theirs, strict=True)
        )
        print(f"{name}: {1 / ours:,.0f} steps/s; {', '.join(ratios)}", flush=True)


if __name__ == "__main__":
    main()
