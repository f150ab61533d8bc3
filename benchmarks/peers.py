"""Times one peer's training loop, with the sizes and the updates of `loop_speed.py`, and prints the seconds.

Each runs in a process of its own, since RLtools refuses one that has imported torch.
Usage: peers.py PEER ALGORITHM WIDTH BATCH STEPS
"""

import importlib
import os
import sys
import time

import gymnasium as gym

WARM_UP = 512


def like_stable_baselines(package, algorithm, width, batch, steps):
    """SBX has the same interface."""
    from stable_baselines3.common.env_util import make_vec_env

    env, count, settings = {
        "DQN": ("CartPole-v1", 1, {"learning_rate": 5e-4, "train_freq": 1, "target_update_interval": 250}),
        "SAC": ("Pendulum-v1", 1, {}),
        "PPO": ("CartPole-v1", 8, {"n_steps": 32, "n_epochs": 20}),
    }[algorithm]
    layers = {"net_arch": [width, width]}
    kind = getattr(importlib.import_module(package), algorithm)
    model = kind("MlpPolicy", make_vec_env(env, count), batch_size=batch, policy_kwargs=layers, **settings)
    # JAX compiles here.
    model.learn(WARM_UP)
    started = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return time.perf_counter() - started


def rltools(library, algorithm, width, batch, steps):
    """With `mkl`, or with the system's `blas`, which should be OpenBLAS."""
    if library == "blas":
        os.environ["RL_TOOLS_DISABLE_MKL"] = "1"
        # An OpenBLAS that is older than the processor would keep to AVX2.
        if "avx512f" in open("/proc/cpuinfo").read():  # noqa: SIM115
            os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"
    import rltools

    sizes = {
        f"{part}_{name}": size
        for part in ("ACTOR", "CRITIC")
        for name, size in (("HIDDEN_DIM", width), ("BATCH_SIZE", batch))
    }
    module = getattr(rltools, algorithm)(
        lambda: gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), -1, 1),
        interface_name=f"{library}_{width}",
        enable_evaluation=False,
        force_blas=True,
        STEP_LIMIT=100_000,
        **sizes,
    )
    state = module.State(0)
    for _ in range(WARM_UP):
        state.step()
    started = time.perf_counter()
    for _ in range(steps):
        state.step()
    return time.perf_counter() - started


def main():
    peer, algorithm, *sizes = sys.argv[1:]
    name, _, library = peer.partition("+")
    run = rltools if library else like_stable_baselines
    print(run(library or name, algorithm, *map(int, sizes)))


if __name__ == "__main__":
    main()
