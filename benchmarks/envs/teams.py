"""Tasks for several agents, as PettingZoo's parallel envs."""

import math

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Team(ParallelEnv):
    metadata = {}  # noqa: RUF012

    def observation_space(self, agent):
        return self.observation_spaces[agent]

    def action_space(self, agent):
        return self.action_spaces[agent]


class Depot(Team):
    """A depot's day in quarter hours. Two batteries, a generator and a van share a grid connection of 150 kW.

    Each battery sees its own charge, and the generator sees none of them. The van must be full when it leaves at noon.
    Rewards are costs in euros.
    """

    STEPS, DEPARTURE, LIMIT_KW, BATTERY_KWH, VAN_KWH = 48, 24, 150.0, 120.0, 80.0
    GENERATOR_KW, CHARGER_KW = (0.0, 40.0, 80.0), (0.0, 11.0, 22.0)

    def __init__(self):
        self.possible_agents = ["battery_a", "battery_b", "generator", "van"]
        battery = spaces.Box(0, np.array([24, 400, 1, self.BATTERY_KWH], np.float32))
        van = spaces.Box(0, np.array([24, 400, 1, self.VAN_KWH], np.float32))
        self.observation_spaces = {
            "battery_a": battery,
            "battery_b": battery,
            "generator": spaces.Box(0, np.array([24, 400, 1], np.float32)),
            "van": spaces.Dict({"observation": van, "action_mask": spaces.MultiBinary(3)}),
        }
        power = spaces.Box(-30, 30, (1,))
        self.action_spaces = {"battery_a": power, "battery_b": power} | dict.fromkeys(
            ("generator", "van"), spaces.Discrete(3)
        )

    def reset(self, seed=None, options=None):
        self.random, self.agents, self.t = np.random.default_rng(seed), self.possible_agents[:], 0
        self.kwh = dict(zip(("battery_a", "battery_b", "van"), self.random.uniform(15, 45, 3).tolist(), strict=True))
        self.peak_kw, self.noise = self.random.uniform(110, 150), 0.0
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        kw, costs = {}, dict.fromkeys(self.agents, 0.0)
        for name in ("battery_a", "battery_b"):
            kw[name] = min(max(float(actions[name][0]), -4 * self.kwh[name]), 4 * (self.BATTERY_KWH - self.kwh[name]))
            costs[name] = 3e-4 * float(actions[name][0]) ** 2
        if "van" in self.agents:
            kw["van"] = min(self.CHARGER_KW[actions["van"]], 4 * (self.VAN_KWH - self.kwh["van"]))
        for name, power in kw.items():
            self.kwh[name] += power / 4
        generated = self.GENERATOR_KW[actions["generator"]]
        costs["generator"] = 0.55 * generated / 4
        grid = self.load_kw + sum(kw.values()) - generated
        overload = max(grid - self.LIMIT_KW, 0)
        # The site's own load is paid for whatever the agents do, so it is left out.
        bill = (self.price * (grid - self.load_kw) + 1.5 * overload) / 4
        self.t, self.noise = self.t + 1, 0.8 * self.noise + self.random.normal(0, 5)
        if self.t == self.DEPARTURE:
            costs["van"] = 1.0 * (self.VAN_KWH - self.kwh["van"])
        rewards = {agent: -cost - bill / len(costs) for agent, cost in costs.items()}
        ended = {agent: self.t == (self.DEPARTURE if agent == "van" else self.STEPS) for agent in self.agents}
        infos = {agent: {"overload_kw": overload / len(costs)} for agent in self.agents}
        observations, truncations = self._observe(), dict.fromkeys(self.agents, False)
        self.agents = [agent for agent in self.agents if not ended[agent]]
        return observations, rewards, ended, truncations, infos

    def _observe(self):
        hour = 6 + self.t / 4
        self.load_kw = 70 + self.peak_kw * math.exp(-(((hour - 14) / 2.5) ** 2)) + self.noise
        self.price = 0.12 if hour < 10 else 0.3
        shared = [hour, self.load_kw, self.price]
        seen = {
            agent: np.array(shared + ([self.kwh[agent]] if agent in self.kwh else []), np.float32)
            for agent in self.agents
        }
        if "van" in seen:
            has_room = self.kwh["van"] < self.VAN_KWH - 1e-6
            seen["van"] = {"observation": seen["van"], "action_mask": np.array([1, has_room, has_room], np.int8)}
        return seen


def depot_rule(observations, charge_kw=22.0, start_kw=215.0):
    """Charges while power is cheap, shaves the peak with the batteries, and starts the generator for the rest."""
    actions = {}
    hour, load, price = observations["generator"]
    actions["generator"] = int(load > start_kw) + int(load > start_kw + 40)
    excess = load - Depot.GENERATOR_KW[actions["generator"]] - Depot.LIMIT_KW
    if "van" in observations:
        missing = Depot.VAN_KWH - observations["van"]["observation"][3]
        actions["van"] = 2 if missing > 1e-3 else 0
    for name in ("battery_a", "battery_b"):
        kwh = observations[name][3]
        if price < 0.2:
            power = min(charge_kw, (Depot.BATTERY_KWH - kwh) / (10 - hour), (-excess - 22 * (hour < 8.5)) / 2)
        else:
            power = -max(excess / 2, kwh / (18 - hour) if hour >= 15.5 else 0)
        actions[name] = np.array([np.clip(power, max(-30, -4 * kwh), 30)], np.float32)
    return actions


def idle_depot(observations):
    """Leaves the batteries and the generator off, and only charges the van."""
    idle = {"battery_a": np.zeros(1, np.float32), "battery_b": np.zeros(1, np.float32), "generator": 0}
    return idle | ({"van": 2 * int(observations["van"]["action_mask"][2])} if "van" in observations else {})


class School(Team):
    """A winter day in quarter hours. A staged boiler heats a tank, which feeds two radiators and the gym's fan heater.

    Each room sees its own temperature and the supply's, and the boiler sees no room. The gym closes halfway through the
    day, and its fan may not run at full speed on a cool supply. Rewards are costs in euros, for fuel and discomfort.
    """

    STEPS, GYM_CLOSES, SET_POINT = 64, 32, 21.0
    BOILER_KW, FAN_PERCENT = (0.0, 12.0, 24.0), (0.0, 50.0, 100.0)
    ROOM_KWH_PER_K, TANK_KWH_PER_K, LOSS_KW_PER_K, HEATER_KW_PER_K = 1.5, 1.2, 0.2, 0.3

    def __init__(self):
        self.possible_agents = ["north", "south", "gym", "boiler"]
        room, valve = spaces.Box(-30, 120, (3,)), spaces.Box(0, 100, (1,))
        gym = spaces.Dict({"observation": room, "action_mask": spaces.MultiBinary(3)})
        self.observation_spaces = {"north": room, "south": room, "gym": gym, "boiler": spaces.Box(-30, 120, (2,))}
        self.action_spaces = {"north": valve, "south": valve, "gym": spaces.Discrete(3), "boiler": spaces.Discrete(3)}

    def reset(self, seed=None, options=None):
        self.random, self.agents, self.t = np.random.default_rng(seed), self.possible_agents[:], 0
        self.rooms = dict(zip(self.agents[:3], self.random.uniform(18, 22, 3).tolist(), strict=True))
        self.tank, self.outdoors = self.random.uniform(40, 60), self.random.uniform(-5, 8)
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        fuel_kw, costs = self.BOILER_KW[actions["boiler"]], {}
        net_kw = fuel_kw - 0.05 * (self.tank - 15)
        for name in self.agents[:-1]:
            percent = self.FAN_PERCENT[actions[name]] if name == "gym" else float(actions[name][0])
            heat_kw = percent / 100 * self.HEATER_KW_PER_K * (self.tank - self.rooms[name])
            loss_kw = self.LOSS_KW_PER_K * (self.rooms[name] - self.outdoors) - (1.0 if name == "south" else 0.0)
            self.rooms[name] += (heat_kw - loss_kw) / 4 / self.ROOM_KWH_PER_K + self.random.normal(0, 0.05)
            costs[name], net_kw = 0.5 * (self.rooms[name] - self.SET_POINT) ** 2 / 4, net_kw - heat_kw
        # A relief valve dumps the heat above 90 degrees.
        self.tank = min(self.tank + net_kw / 4 / self.TANK_KWH_PER_K, 90.0)
        self.t, self.outdoors, costs["boiler"] = (
            self.t + 1,
            self.outdoors + self.random.normal(0, 0.2),
            0.1 * fuel_kw / 4,
        )
        terminations = {agent: agent == "gym" and self.t == self.GYM_CLOSES for agent in self.agents}
        truncations, observations = dict.fromkeys(self.agents, self.t == self.STEPS), self._observe()
        infos = {agent: {} for agent in self.agents}
        self.agents = [agent for agent in self.agents if not (terminations[agent] or truncations[agent])]
        return observations, {agent: -cost for agent, cost in costs.items()}, terminations, truncations, infos

    def _observe(self):
        seen = {name: np.array([self.rooms[name], self.tank, self.outdoors], np.float32) for name in self.agents[:-1]}
        if "gym" in seen:
            seen["gym"] = {"observation": seen["gym"], "action_mask": np.array([1, 1, self.tank > 35], np.int8)}
        return seen | {"boiler": np.array([self.tank, self.outdoors], np.float32)}


def school_rule(observations, supply=40.0, slope=0.5, offset=0.05):
    """Deadbeat control of each room from the true model, and a heating curve for the supply."""
    tank, outdoors = observations["boiler"]
    target = supply - slope * outdoors
    actions = {"boiler": int(tank < target) + int(tank < target - 3)}
    for name in observations.keys() - {"boiler"}:
        room = (observations[name]["observation"] if name == "gym" else observations[name])[0]
        wanted_kw = 4 * School.ROOM_KWH_PER_K * (School.SET_POINT - offset - room)
        wanted_kw += School.LOSS_KW_PER_K * (room - outdoors) - (name == "south")
        share = np.clip(wanted_kw / (School.HEATER_KW_PER_K * max(tank - room, 1)), 0, 1)
        if name == "gym":
            actions[name] = min(round(2 * share), 1 + int(observations[name]["action_mask"][2]))
        else:
            actions[name] = np.array([100 * share], np.float32)
    return actions


class Spread(Team):
    """The dynamics, rewards and seeding of mpe2's `simple_spread_v4`, in plain floats, which are far quicker."""

    PUSHES = ((0.0, 0.0), (-5.0, 0.0), (5.0, 0.0), (0.0, -5.0), (0.0, 5.0))

    def __init__(self):
        self.possible_agents = ["agent_0", "agent_1", "agent_2"]
        self.observation_spaces = dict.fromkeys(self.possible_agents, spaces.Box(-np.inf, np.inf, (18,)))
        self.action_spaces = dict.fromkeys(self.possible_agents, spaces.Discrete(5))

    def reset(self, seed=None, options=None):
        points = [complex(*point) for point in np.random.default_rng(seed).uniform(-1, 1, (6, 2))]
        self.positions, self.landmarks, self.velocities = points[:3], points[3:], [0j] * 3
        self.agents, self.t = self.possible_agents[:], 0
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        forces, agents = [complex(*self.PUSHES[actions[agent]]) for agent in self.agents], self.agents
        for a, b in ((0, 1), (0, 2), (1, 2)):
            distance = abs(offset := self.positions[a] - self.positions[b])
            depth = (0.3 - distance) / 1e-3
            push = 100 * offset / distance * (max(depth, 0) + math.log1p(math.exp(-abs(depth)))) * 1e-3
            forces[a], forces[b] = forces[a] + push, forces[b] - push
        self.positions = at = [position + v * 0.1 for position, v in zip(self.positions, self.velocities, strict=True)]
        self.velocities = [v * 0.75 + force * 0.1 for v, force in zip(self.velocities, forces, strict=True)]
        uncovered = sum(min(abs(position - landmark) for position in at) for landmark in self.landmarks)
        collisions = [sum(abs(position - other) < 0.3 for other in at) - 1 for position in at]
        rewards = {agent: -(uncovered + count) / 2 for agent, count in zip(agents, collisions, strict=True)}
        self.t += 1
        self.agents = agents if self.t < 25 else []
        ends = dict.fromkeys(agents, False), dict.fromkeys(agents, self.t == 25)
        return self._observe(), rewards, *ends, {agent: {} for agent in agents}

    def _observe(self):
        rows = []
        for index, own in enumerate(self.positions):
            others = [point - own for point in self.landmarks + self.positions[:index] + self.positions[index + 1 :]]
            rows.append([self.velocities[index], own, *others, 0, 0])
        return dict(zip(self.possible_agents, np.array(rows, np.complex64).view(np.float32), strict=True))
