import ctypes
import json
import subprocess

import numpy as np
import onnxruntime
import pytest
from crews import Crew, Twins, crew_rule
from support import flat, linux_only

from rltrain import DirectSamplerCore, GymEnvs, load_policy
from rltrain.envs.team import TeamEnv
from rltrain.policy.loading import Policy, read_policy
from rltrain.policy.models import policy_of_agent
from rltrain.specs.limits import Limit
from rltrain.utils.errors import EnvError
from rltrain.utils.trees import walk

SMALL = "agent=auto trainer.compile=eager trainer.total_steps=72 trainer.eval_every=72"
CREW = f"{SMALL} env.id=crews:Crew buffer.n_step=3 +limits.heat.per_step=9 +limits.crane.heat.per_episode=11"
TWINS = f"{SMALL} env.id=crews:Twins"
MASKS = {"gate": [0, 1, 1]}


def observations_from(random):
    def readings():
        return random.normal(300, 2, 2).astype(np.float32)

    crane = {"observation": readings(), "action_mask": np.ones(2, np.int8)}
    return {"pump 0": readings(), 7: readings(), "gate": int(random.integers(1, 5)), "crane": crane}


def play(env, rule):
    (observation, info), steps = env.reset(seed=0), []
    while not (steps and any(steps[-1][2:4])):
        steps.append(env.step(env.joint_rule(rule)(observation, info["action_mask"])))
        observation, info = steps[-1][0], steps[-1][4]
    return steps


@pytest.mark.parametrize(("terminates", "last"), [(False, [1, 0, 1, 0]), (True, [0, 0, 0, 0])])
def test_the_team_is_one_env_whose_agents_come_and_go(terminates, last):
    env = TeamEnv(Crew(terminates=terminates))
    observations, rewards, terminated, truncated, infos = zip(*play(env, crew_rule), strict=True)
    assert env.team.groups == [["pump 0", "7"], ["gate"], ["crane"]]
    assert [o["is_present"].tolist() for o in observations] == [[1, 1, 0, 1], [1, 1, 1, 1], *[[1, 0, 1, 1]] * 3, last]
    assert rewards == (33, 33, 34, 15, 14, 14)
    assert (terminated, truncated) == ((False,) * 5 + (terminates,), (False,) * 5 + (not terminates,))
    assert (infos[1]["heat"], infos[1]["crane"]["heat"], infos[1]["is_success"]) == (8, 2, 0.25)
    assert infos[0]["rewards"] == {"pump 0": 10, "7": 20, "crane": 3}
    assert infos[-1]["agent_returns"] == {"pump 0": 60, "7": 60, "crane": 18, "gate": 5}


def test_an_agent_that_has_left_still_counts_in_the_success_rate():
    env = TeamEnv(Crew())
    assert [play(env, crew_rule)[at][4]["is_success"] for at in (-1, 0)] == [1 / 4, 1 / 3]


@pytest.mark.parametrize(("given", "kept"), [([0, 1, 0], [0, 1, 0]), ([0, 0, 0], [1, 1, 1]), (None, [1, 1, 1])])
def test_a_truncated_episodes_value_goes_on_from_legal_actions(given, kept):
    env = TeamEnv(Crew(lambda env, *result: result[4]["gate"].update(action_mask=given), fault_at=6))
    assert play(env, crew_rule)[-1][4]["action_mask"][env.team.mask_columns["gate"]].tolist() == kept


@pytest.mark.parametrize("heat", [[1.0, 5.0], "5", {"motor": 5.0}])
def test_a_limit_does_not_overlook_an_agent_whose_cost_is_no_number(heat):
    env = TeamEnv(Crew(lambda env, *result: result[4][7].update(heat=heat)))
    assert "must be one finite number" in Limit("heat", "step", 9).read(play(env, crew_rule)[1][4])


def test_a_mask_under_another_name_is_noticed_for_any_agent():
    class Misnamed(Twins):
        def reset(self, seed=None, options=None):
            return super().reset()[0], {"left": {}, "right": {"legal_actions": [0]}}

    (env := TeamEnv(Misnamed())).reset()
    assert "agent 'right', info['legal_actions'] looks like" in env.warnings[0]
    assert "action_masks()" not in env.warnings[0]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        *(
            (lambda env, *result, at=at: result[at].pop(7), f"agent 7 is missing from the {name}")
            for at, name in enumerate(["observations", "rewards", "terminations", "truncations", "infos"])
        ),
        (lambda env, *result: result[0].pop("gate"), "agent 'gate' is missing from the observations"),
        (lambda env, *result: result[0].update({7: np.zeros(3)}), r"observation\['7'\] has shape"),
        (lambda env, *result: result[1].update({7: np.nan}), "reward of agent 7 must be one finite number"),
        (lambda env, *result: result[2].update({7: True}), "agent 7 is terminated or truncated, but is still"),
        (lambda env, *result: result[4]["gate"].update(action_mask=[0, 0, 0]), "agent 'gate' allows no action"),
        (lambda env, *result: result[0]["crane"].pop("action_mask"), "agent 'crane' has an action mask at some"),
        (lambda env, *result: result[2].update(gate=True), "agent 'gate' has joined `agents`, but is terminated"),
        (lambda env, *result: result[3].update({7: np.zeros(2)}), "truncation of agent 7 must be one bool"),
        (lambda env, *result: result[2].update({7: "False"}), "termination of agent 7 must be one bool"),
        (lambda env, *result: result[0].update({7: np.full(2, np.nan)}), r"observation\['7'\] holds NaN"),
        (lambda env, *result: result[4].update(action_mask={"gate": [1, 0, 0]}), "in that agent's own info"),
        (lambda env, *result: result[4].update(Gate=result[4].pop("gate")), "agent 'Gate' is in its infos"),
        (lambda env, *_: env.agents.remove(7), "agent 7 has left `agents`, but is neither"),
        (lambda env, *_: env.agents.append("ghost"), "agent 'ghost' is in its `agents`, but not in possible_agents"),
    ],
)
def test_a_breach_of_the_api_names_the_agent_and_the_step(fault, message):
    with DirectSamplerCore.build(GymEnvs("crews:Crew", {"fault": fault})) as core:
        core.reset_all_envs()
        core.step(actions := np.zeros((1, 6), np.float32))
        with pytest.raises(EnvError, match=rf"\A.*step 2 of its episode.*{message}.*\Z"):
            core.step(actions)


def test_like_agents_share_weights_and_learn_different_roles(train):
    run = train("agent=auto env.id=crews:Twins trainer.total_steps=2000 trainer.eval_every=2000 buffer.capacity=2000")
    assert "the score is the sum of their returns" in run.out
    assert run.summary["eval_return"] == 2
    assert not any(".groups.1." in str(path) for path, _ in walk(read_policy(run.folder, False)["weights"]))


def test_a_team_with_no_discrete_action_trains_traced(train):
    run = train(TWINS.replace("eager", "false"), "+env.kwargs.is_continuous=true")
    assert (run.status, run.err) == (0, "")
    assert run.metrics[-1]["agent/long_horizon_share"] > 0


def test_each_agent_acts_on_its_own_observation_alone(trained):
    saved, random = read_policy(trained(CREW).folder, False), np.random.default_rng(0)
    for path, weights in walk(saved["weights"]):
        # Dense weights and components would show any path between agents. With fences, wild readings are imputed.
        if "params" in path or "unmixing" in path:
            weights[...] = random.normal(0, 0.3, weights.shape)
        elif path[-1] in ("low", "high"):
            weights[...] = 0 if path[-1] == "low" else 600
    team = Policy(saved).start()
    for agent in Crew().possible_agents:
        alone, actions = Policy(policy_of_agent(saved, agent, "agent"), mode="eager"), []
        for _ in range(6):
            own = {agent: observations_from(random)[agent]}
            actions.append(action := flat(team(own, MASKS)[agent]))
            for others in (observations_from(random), {"pump 0": np.float32([-32768, 300]), 7: np.float32([1, 1e9])}):
                assert (flat(team(others | own, MASKS)[agent]) == action).all()
            assert flat(alone.act(own[agent], MASKS.get(agent))) == pytest.approx(action, abs=1e-4)
        assert agent == "gate" or len(np.unique(actions, axis=0)) == 6
    with pytest.raises(ValueError, match="no agent 'pump_0'"):
        team({"pump_0": np.zeros(2)})


def test_a_missing_mask_is_noticed_for_an_agent_that_joins_late(trained, caplog):
    policy = load_policy(trained(CREW).folder)
    policy.act({7: np.zeros(2)})
    assert "got none" not in caplog.text
    policy.act({"gate": 1})
    assert "got none" in caplog.text


def test_absent_agents_stay_out_of_the_statistics(trained):
    statistics = read_policy(trained(CREW).folder, False)["weights"]["normalizer"]["observation0"]
    assert statistics["mean"] == pytest.approx([300, 300], abs=1)
    assert statistics["variance"] == pytest.approx([4, 4], abs=2)


def test_nothing_is_learned_from_an_agent_that_has_left(train, trained):
    assert train(CREW, "+env.kwargs.last_reading=303").weights == trained(CREW).weights


def test_a_resume_is_exact_whichever_sampler_goes_on(train, trained, rltrain, stopping_after):
    for looks, sampler in {7: "processes", 23: "threads"}.items():
        with stopping_after(looks):
            stopped = train(CREW, f"sampler={sampler}", folder="stopped")
        assert stopped.status == 143, stopped.err
    stopped.status = rltrain("resume", stopped.folder, "sampler=inline").status
    assert stopped.weights == trained(CREW).weights
    assert stopped.summary["resume_exact"]


def test_eval_scores_the_sum_of_returns_beside_a_baseline(trained, rltrain, _in_this_process):
    run = trained(CREW)
    scores = json.loads(rltrain("eval", run.folder, "--baseline", "crews:crew_rule", "--json").out)
    assert scores["baseline"]["return_mean"] == 33 + 33 + 34 + 15 + 14 + 14
    heat = {key: (limit["value"], limit["met"]) for key, limit in scores["limits"].items()}
    assert heat == {"heat": (pytest.approx(40 / 6), True), "crane.heat": (12, False)}
    assert scores["return_mean"] == pytest.approx(run.summary["eval_return"])
    scores = json.loads(rltrain("eval", run.folder, "--baseline", run.folder, "--json").out)
    assert scores["difference"]["mean"] == pytest.approx(0, abs=1e-3)


@linux_only
def test_each_agents_policy_is_exported(trained, rltrain, _short_c_checks, _one_table_of_onnx_operators):
    folder, observations = trained(CREW).folder, observations_from(np.random.default_rng(0))
    wanted = load_policy(folder).start()(observations, MASKS)
    assert (result := rltrain("export", folder, "--output", "crew.c")).status == 0, result.err
    for agent, name in {"pump 0": "crew_pump_0", 7: "crew_7", "gate": "crew_gate", "crane": "crew_crane"}.items():
        subprocess.run(["gcc", "-shared", "-fPIC", f"{name}.c", "-o", f"{name}.so", "-lm"], check=True)
        own = np.float64(observations[agent]["observation"] if agent == "crane" else [observations[agent]])
        mask = {"gate": np.uint8(MASKS["gate"]).ctypes, "crane": np.uint8([1, 1]).ctypes}.get(agent)
        action = np.zeros(len(flat(wanted[agent])))
        assert ctypes.CDLL(f"./{name}.so")[f"{name}_act"](own.ctypes, mask, None, action.ctypes) == 0
        assert action == pytest.approx(flat(wanted[agent]), abs=1e-3)

    for legal, mask in enumerate(np.eye(3, dtype=np.uint8)):
        action = np.zeros(1)
        ctypes.CDLL("./crew_gate.so").crew_gate_act(np.float64([2]).ctypes, mask.ctypes, None, action.ctypes)
        assert action == [legal + 1]

    assert rltrain("export", folder, "--output", "crane.onnx", "--agent", "crane").status == 0
    session = onnxruntime.InferenceSession("crane.onnx")
    arrays = observations["crane"]["observation"][None], np.ones((1, 2), bool)
    inputs = {part.name: array for part, array in zip(session.get_inputs(), arrays, strict=True)}
    assert flat(tuple(session.run(None, inputs))) == pytest.approx(flat(wanted["crane"]), abs=1e-3)
    assert "must be one of pump 0, 7, gate, crane" in rltrain("export", folder, "--output", "a.c", "--agent", "x").err


def test_payments_between_agents_do_not_make_a_team_rivals(train):
    assert train(SMALL, "env.id=crews:Knockout +env.kwargs.prize=1.001").summary["eval_return"] == pytest.approx(
        0.001, rel=1e-3
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{TWINS} +env.kwargs.are_rivals=true", "two-player games"),
        (f"{SMALL} env.id=crews:Knockout", "episodes, so as a team"),
        (f"{TWINS} env.vectorized=true", "env.vectorized"),
        (f"{TWINS} env.drop_keys=[a]", "env.drop_keys: does not work with a team"),
        ("env.id=crews:Twins agent=dqn", "does not work with a team"),
    ],
)
def test_what_a_team_cannot_do_is_refused_by_name(train, overrides, message):
    result = train(overrides)
    assert result.status and message in result.err
