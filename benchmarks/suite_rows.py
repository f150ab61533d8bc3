"""The rows of `suite.py`, in named groups: each row's env, budget and goal."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field

import gymnasium as gym

from benchmarks.envs import field as third_party


def own_rule(env):
    return lambda *_: env.rule()


@dataclass(frozen=True)
class Row:
    env_id: str
    steps: int
    goal: float | None = None
    episodes: int = 100
    times_rule: float | None = None
    """The goal as a multiple of the rule's score on the same episodes. For a cost, 1.05 means within 5%."""
    rule: Callable | None = None
    """Takes the env, and returns `act(observation, info)` for one episode."""
    kwargs: dict = field(default_factory=dict)

    @property
    def overrides(self):
        group = "minatar" if self.env_id.startswith("MinAtar") else "gym"
        kwargs = [f"+env.kwargs.{name}={value}" for name, value in self.kwargs.items()]
        return [f"env={group}", f"env.id={self.env_id}", *kwargs, "tuned=none", f"trainer.total_steps={self.steps}"]

    def make_env(self):
        module, _, name = self.env_id.rpartition(":")
        if module:
            return getattr(importlib.import_module(module), name)(**self.kwargs)
        if name.startswith("MinAtar") and name not in gym.registry:
            importlib.import_module("minatar.gym").register_envs()
        return gym.make(name)


def real_units(name, steps, goal=None):
    return Row(f"benchmarks.real_units:{name}", steps, goal, 30, None if goal else 1.05, own_rule)


def messy(name, steps, times_rule, episodes=50):
    return Row(f"benchmarks.envs.messy:{name}", steps, None, episodes, times_rule, own_rule)


def held_out(name, steps, times_rule, episodes=50):
    return Row(f"benchmarks.envs.held_out:{name}", steps, None, episodes, times_rule, own_rule)


def plants(*names):
    episodes = {"reactor": 2}  # Each has 8,640 steps.
    plant = "benchmarks.envs.field:Plant"
    return {
        name: Row(plant, 100_000, None, episodes.get(name, 10), 1.0, third_party.tuned_pid, {"name": name})
        for name in names
    }


def supply_chain(name):
    return Row("benchmarks.envs.field:supply_chain", 50_000, None, 30, 1.0, third_party.base_stock, {"name": name})


HALFCHEETAH = Row("HalfCheetah-v5", 100_000, 9000, 10)

GROUPS = {
    "standard": {
        "cartpole": Row("CartPole-v1", 50_000, 475),
        "cartpole_rescaled": Row("benchmarks.real_units:rescaled_cartpole", 50_000, 475),
        "acrobot": Row("Acrobot-v1", 100_000, -85),
        "mountaincar": Row("MountainCar-v0", 150_000, -115),
        "lunarlander": Row("LunarLander-v3", 200_000, 220),
        "taxi": Row("Taxi-v4", 100_000, 7),
        "pendulum": Row("Pendulum-v1", 20_000, -165),
        "pendulum_rescaled": Row("benchmarks.real_units:rescaled_pendulum", 20_000, -165),
        "mountaincar_continuous": Row("MountainCarContinuous-v0", 50_000, 90),
        "lunarlander_continuous": Row("LunarLanderContinuous-v3", 150_000, 220),
        "halfcheetah": HALFCHEETAH,
        "breakout": Row("MinAtar/Breakout-v1", 1_000_000, 25),
        "thermostat": real_units("Thermostat", 20_000, -5.8),
        "inventory": real_units("Inventory", 50_000, -48_600),
        "ten_products": real_units("TenProducts", 200_000),
        "fuel_depot": real_units("FuelDepot", 200_000),
        "server_pool": real_units("ServerPool", 50_000),
        "blender": real_units("Blender", 20_000),
    },
    "messy": {
        "tank": messy("Tank", 20_000, 1.05),
        "spill": messy("Spill", 20_000, 1.15),
        "bad_readings": messy("BadReadings", 20_000, 1.15),
        "big_pump": messy("BigPump", 20_000, 1.15),
        "long_pipe": messy("LongPipe", 20_000, 1.2),
        "paid_tank": messy("PaidTank", 20_000, 1.15),
        "cluttered_tank": messy("ClutteredTank", 20_000, 1.15),
        "spike": messy("Spike", 3000, 0.98),
        "offset": messy("Offset", 3000, 0.98),
        "small_bytes": messy("SmallBytes", 3000, 0.98),
        "warehouse": messy("Warehouse", 75_000, 0.8, episodes=5),
        "queue": messy("Queue", 50_000, 0.97),
        "machining": Row("benchmarks.envs.coordination:Machining", 50_000, None, 50, 0.95, own_rule),
    },
    "held_out": {
        "governor": held_out("Governor", 20_000, 1.05),
        "compressor": held_out("Compressor", 20_000, 1.15),
        "cold_room": held_out("ColdRoom", 20_000, 1.15),
        "web_guide": held_out("WebGuide", 20_000, 1.15),
        "antenna": held_out("Antenna", 20_000, 1.2),
        "dryer": held_out("Dryer", 20_000, 1.15),
        "aerator": held_out("Aerator", 20_000, 1.15),
        "fish_farm": held_out("FishFarm", 75_000, 0.8, episodes=5),
        "couriers": held_out("Couriers", 50_000, 0.97),
        "freight": held_out("Freight", 50_000, 0.95),
        "forklift": held_out("Forklift", 100_000, 0.9),
    },
    "plants": plants("cstr", "four_tank", "boiler_drum", "plane3d_heading", "hvac", "wind_turbine"),
    "held_out_plants": plants(
        *("first_order", "ph_neutralization", "distillation", "glass_furnace", "cement_kiln", "reactor", "battery"),
        *("plane", "plane_sine", "plane_energy", "plane3d_circle", "plane3d_racetrack", "plane3d_figure8", "patrol"),
    ),
    "field": {
        # The greenhouse and the job shop are deterministic, so one episode is enough.
        "greenhouse": Row("benchmarks.envs.field:greenhouse", 100_000, 2.9, 1),
        "serial": supply_chain("Serial"),
        "multi_echelon": supply_chain("MultiEchelon"),
        "job_shop": Row("benchmarks.envs.field:JobShop", 100_000, -1400, 1),
        "door_key": Row("benchmarks.envs.field:door_key", 100_000, 0.9, 30),
        "finger": Row(
            "benchmarks.envs.field:ControlSuite", 100_000, 400, 20, kwargs={"domain": "finger", "task": "turn_hard"}
        ),
    },
    "locomotion": {
        "ant": Row("Ant-v5", 100_000, 2000, 10),
        "hopper": Row("Hopper-v5", 100_000, 2700, 10),
        "walker2d": Row("Walker2d-v5", 100_000, 3400, 10),
        "halfcheetah": HALFCHEETAH,
    },
}
ROWS = {name: row for group in GROUPS.values() for name, row in group.items()}
