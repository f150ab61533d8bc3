import pytest
import torch
from support import random_batch, small_model, updater_for

OBSERVATION = torch.tensor([1.0, 0.3, -2.0])


@pytest.mark.parametrize("spread", [[1e-3, 1e-3, 1e-3], [1, 0, 0]])
def test_it_acts_as_it_learned_to_though_observations_barely_vary(spread):
    model = small_model("agent=crossq agent.actor_every_updates=1")
    batch = random_batch(model, 32)
    batch.states[:] = OBSERVATION + torch.tensor(spread) * batch.states
    updater = updater_for(model, batch)
    for step in range(5):
        updater.update(0, step)
    learning = model.agent.actor.trainable(model.state["actor"])(batch.states)[:, :3].tanh()
    acting = model.act(model.state, batch.states, None, None, {})[0]
    torch.testing.assert_close(acting.mean(0), learning.mean(0), atol=0.02, rtol=0)


def test_it_finds_the_best_action_for_a_constant_observation():
    model = small_model("agent=crossq agent.lr=1e-2 agent.initial_temperature=0.1")
    batch, random = random_batch(model, 64), torch.Generator().manual_seed(0)
    batch.states[:], batch.next_states[:], batch.discounts[:], batch.weights[:] = OBSERVATION, OBSERVATION, 0, 1
    updater = updater_for(model, batch, "traced")
    for step in range(240):
        batch.actions.uniform_(-1, 1, generator=random)
        batch.rewards[:] = -(batch.actions - 0.5).abs().sum(1, keepdim=True)
        updater.update(0, step)
    assert model.act(model.state, OBSERVATION[None], None, None, {})[0][0].tolist() == pytest.approx(
        [0.5] * 3, abs=0.25
    )
