import pytest
import torch
from gymnasium import spaces
from support import AGENTS, DISCRETE, composed, random_batch, updater_for
from torch import nn

from rltrain.config.resolving import resolve
from rltrain.learning.agent import LearningRateSchedule
from rltrain.learning.optimizers import OptimizerSettings, TorchOptimizer, initial_moments
from rltrain.networks.functional import Network
from rltrain.run.model import new_model
from rltrain.specs.spaces import EnvSpec

SHORT = "trainer.total_steps=60 trainer.eval_max_steps=5 trainer.compile=eager"
SPECS = {
    True: EnvSpec(spaces.Box(-5, 5, (3,)), spaces.Discrete(3)),
    False: EnvSpec(spaces.Box(-5, 5, (3,)), spaces.Box(-1, 1, (3,))),
}


@pytest.mark.parametrize("spares", [False, True])
@pytest.mark.parametrize(
    ("name", "options", "is_pure"),
    [
        ("Adam", {"betas": (0.0, 0.9), "eps": 1e-3}, True),
        ("AdamW", {}, True),
        ("RMSprop", {"alpha": 0.9}, True),
        ("RMSprop", {"momentum": 0.5, "eps": 1e-2}, True),
        ("SGD", {}, True),
        ("SGD", {"momentum": 0.9, "nesterov": True}, True),
        ("RMSprop", {"centered": True}, False),
        ("Adafactor", {}, False),
    ],
)
def test_each_agrees_with_torch(name, options, is_pure, spares):
    torch.manual_seed(0)
    module, kind = nn.Sequential(nn.Linear(3, 2), nn.LayerNorm(2)), getattr(torch.optim, name)
    network = Network(module)
    settings = OptimizerSettings(kind=kind, options=options, weight_decay=0.3, spare_biases_and_norms=spares)
    ours, params = settings.build(network, torch.device("cpu")), network.initial_weights()["params"]
    matrix, *vectors = module.parameters()
    groups = [{"params": [matrix]}, {"params": vectors, "weight_decay": 0.0 if spares else 0.3}]
    theirs, moments = kind(groups, lr=0.05, weight_decay=0.3, **options), initial_moments(params)
    for _ in range(8):
        gradient = torch.randn(len(params))
        params, moments = ours.step(params, gradient, moments, torch.tensor(0.05))
        for layer, piece in zip(module.parameters(), network.unflatten(gradient).values(), strict=True):
            layer.grad = piece.clone()
        theirs.step()
    assert isinstance(ours, TorchOptimizer) != is_pure
    torch.testing.assert_close(params, network.initial_weights()["params"])


def test_warm_up_and_cosine():
    factor = LearningRateSchedule("cosine", warmup_updates=4)
    # A third of the way, the cosine has fallen by a quarter.
    assert [factor(0, 0, 0.2), factor(0, 3, 0.2), factor(1 / 3, 9, 0.2), factor(1, 9, 0.2)] == pytest.approx(
        [0.25, 1, 0.8, 0.2]
    )


@pytest.mark.parametrize("agent", [*AGENTS, "auto"])
def test_every_agent_obeys_the_group(agent):
    """SGD leaves at 0 the second moments that Adam would move."""
    config, spec = (
        composed(f"agent={agent}", "tuned=none", "network.hidden=[8]", "optimizer=sgd"),
        SPECS[agent in DISCRETE],
    )
    model = new_model(resolve(config, spec), spec, False, "cpu", None)
    updater = updater_for(model, random_batch(model))
    for step in range(3):
        updater.update(0, step)
    moments = [part for name, part in model.state.items() if name.endswith("optimizer") and "temperature" not in name]
    assert {(bool(part["steps"]), bool(part["square"].any())) for part in moments} == {(True, False)}


def test_the_fast_path_is_traced_and_follows_its_schedule(train):
    run = train("optimizer=adamw optimizer.spare_biases_and_norms=true optimizer.warmup_updates=1000 agent.lr=1")
    assert (run.err, run.metrics[-1]["agent/lr"]) == ("", pytest.approx(0.1 * 51 / 1000))


@pytest.mark.parametrize("more", ["Muon", "LBFGS +optimizer.max_iter=1"])
def test_any_torch_class_says_that_it_is_eager_and_resumes_exactly(train, stopping_after, more):
    overrides = f"optimizer._target_=torch.optim.{more} trainer.total_steps=120"
    with stopping_after(110):
        stopped = train(overrides, folder="run")
    assert (stopped.err.count("\n"), "keeps its state in Python" in stopped.err, stopped.summary["updates"] > 0) == (
        1,
        True,
        True,
    )
    resumed = train(overrides, folder="run")
    assert (resumed.weights, resumed.summary["resume_exact"]) == (train(overrides).weights, True)


def test_a_torch_adam_gets_the_agents_epsilon(train):
    weights = {train(f"+optimizer.amsgrad=true agent.adam_epsilon={value}", SHORT).weights for value in (0.1, 0.001)}
    assert len(weights) == 2


def test_adams_epsilon_is_not_dropped_in_silence(train):
    assert "agent.adam_epsilon has no effect" in train("optimizer=sgd agent.adam_epsilon=1e-3", SHORT).err
