"""Every built-in agent's gradients, from a fast update and from an eager one, on the batches of a real run."""

import pytest
from support import USER

from rltrain.backends import executor
from rltrain.backends.checks import Check
from rltrain.backends.comparison import Comparison
from rltrain.backends.native import libraries

HEATER = "env.id=released_2:Heater +env.kwargs.actions="
LOGS = f"{HEATER}continuous data.source={USER.parent}/migrations/format_2/logs.npz data.updates=4 trainer.total_steps=0"
RUNS = {
    "dqn": "agent.dueling=true network._target_=parts.Regularised network.hidden=null",
    "rainbow": "agent=rainbow agent.head_hidden=0 network.layer_norm=true normalizer.observations=true",
    "iqn": "agent=iqn agent.head_hidden=0 agent.munchausen=true env=pettingzoo env.id=boards:Nim",
    "sac": f"agent=sac {HEATER}continuous",
    "td3": f"agent=td3 agent.actor_every_updates=1 {HEATER}continuous",
    "crossq": f"agent=crossq agent.actor_every_updates=1 {HEATER}continuous",
    "ppo": "agent=ppo",
    "auto, discrete": f"agent=auto {HEATER}discrete",
    "auto, continuous": f"agent=auto {HEATER}continuous",
    "auto, mixed": f"agent=auto {HEATER}mixed",
    "bc": f"agent=bc {LOGS}",
    "iql": f"agent=iql {LOGS}",
    "gru": f"agent=auto network.memory=gru {HEATER}discrete",
    "complex numbers and overflow": "network._target_=frozen.HashedFilter network.hidden=null",
}


@pytest.mark.skipif(not libraries.has_compiler(), reason="there is no C++ compiler")
@pytest.mark.parametrize("name", RUNS)
def test_compiled_gradients_are_eagers(name, train, monkeypatch):
    updates, difference = [], Comparison._difference

    def record(self, eager, *snapshots):
        if self._is_learning:
            updates.append([(fast.clone(), result.value) for fast, result in zip(self._probed, eager, strict=False)])
        return difference(self, eager, *snapshots)

    monkeypatch.setattr(Comparison, "_difference", record)
    monkeypatch.setattr(Check, "is_due", lambda check: check.name.startswith("the update"))
    monkeypatch.setattr(executor, "HOT_ROLES", ("learning",))
    if name not in ("auto, mixed", "complex numbers and overflow"):
        # It is the generated code that is under test, and it builds several times faster unoptimised.
        monkeypatch.setattr(libraries, "_FLAGS", [*libraries._FLAGS, "-O0"])
    steps = "" if "total_steps" in RUNS[name] else "trainer.total_steps=56"
    run = train(RUNS[name], steps, "trainer.compile=true trainer.eval_episodes=0")
    assert (run.status, "slower" in run.err, len(updates) >= 3) == (0, False, True), run.err
    for gradients in updates:
        largest = max(eager.norm() for _, eager in gradients)
        assert largest > 0
        for fast, eager in gradients:
            # A sum that cancels, as for a bias before batch norm, is rounding noise in both.
            assert (fast - eager).norm() <= 1e-4 * eager.norm() + 2e-6 * largest, eager.shape
