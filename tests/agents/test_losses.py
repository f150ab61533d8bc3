import pytest
import torch
from support import random_batch, small_model, updater_for
from torch import distributions, nn, tensor

from rltrain.learning.losses import project, quantile_loss, squashed_gaussian, weighted_mean
from rltrain.learning.optimizers import initial_moments, minimize
from rltrain.networks.functional import Network
from rltrain.networks.layers import BatchRenorm


def test_weights_multiply_each_loss_once():
    assert weighted_mean(tensor([[1.0], [3.0]]), tensor([[1.0], [0.5]])) == 1.25


@pytest.mark.parametrize("double", [False, True])
def test_the_target_takes_the_best_legal_action(double):
    model = small_model(f"agent.double={double}", masks=True)
    for name in ("online", "target"):
        model.state[name]["params"].zero_()[-3:] = tensor([1.0, 100.0, 3.0])
    batch = random_batch(model, 2)
    batch.actions[:], batch.rewards[:, 0], batch.discounts[:, 0] = 0, tensor([0, 7.0]), tensor([0.5, 0])
    batch.next_masks[:] = tensor([[True, False, True], [False, False, False]])
    assert (updater_for(model, batch).update(0, 0) + 1).tolist() == [1.5, 7]


def test_double_q_values_the_online_networks_choice():
    model = small_model("agent.double=true")
    model.state["online"]["params"].zero_()[-3:] = tensor([0.0, 5.0, 1.0])
    model.state["target"]["params"].zero_()[-3:] = tensor([9.0, 2.0, 4.0])
    batch = random_batch(model, 1)
    batch.actions[:], batch.rewards[:], batch.discounts[:] = 0, 0, 1
    assert updater_for(model, batch).update(0, 0).tolist() == [2]


def test_projection():
    chances, atoms = tensor([[0.2, 0.3, 0.5]]), tensor([[-1.0, 0, 1]])
    assert project(chances, 0 * atoms, -1, 1).tolist() == [[0, 1, 0]]
    assert project(chances, 5 + 0 * atoms, -1, 1).tolist() == [[0, 0, 1]]
    assert project(chances, -atoms, -1, 1)[0].tolist() == pytest.approx([0.5, 0.3, 0.2])
    assert project(chances, 0.5 * atoms, -1, 1)[0].tolist() == pytest.approx([0.1, 0.65, 0.25])


def test_quantile_loss_and_its_slope():
    values = tensor([[0.0]], requires_grad=True)
    loss = quantile_loss(values, tensor([[0.25]]), tensor([[0.5, -3.0]]))
    assert loss.item() == pytest.approx((0.25 * 0.125 + 0.75 * 2.5) / 2)
    assert torch.autograd.grad(loss, values)[0].item() == pytest.approx((-0.25 * 0.5 + 0.75) / 2)


def test_squashed_density_agrees_with_torch():
    torch.manual_seed(0)
    output = torch.randn(5, 4, dtype=torch.float64) / 2
    actions, log_density = squashed_gaussian(output, torch.randn(5, 2, dtype=torch.float64))
    normal = distributions.Normal(output[:, :2], output[:, 2:].exp())
    expected = distributions.TransformedDistribution(normal, distributions.TanhTransform()).log_prob(actions)
    torch.testing.assert_close(log_density[:, 0], expected.sum(1))


def test_batch_renorm_begins_as_batch_norm_and_then_uses_running_statistics():
    torch.manual_seed(0)
    batch, layer = torch.randn(64, 3) * 1.5 + 1, BatchRenorm(3, warm_up=1)
    torch.testing.assert_close(layer(batch), nn.BatchNorm1d(3, eps=1e-3)(batch))
    torch.testing.assert_close(layer.mean, batch.mean(0))
    other = torch.randn(64, 3)
    torch.testing.assert_close(layer.eval()(other), layer.train()(other))
    torch.testing.assert_close(layer.mean, torch.cat([batch, other]).mean(0))


@pytest.mark.parametrize("beta_1", [0.9, 0.5])
def test_the_optimizer_agrees_with_torch(beta_1):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    network, reference = Network(module), torch.optim.Adam(module.parameters(), 0.01, (beta_1, 0.999), 1e-4)
    weights = network.initial_weights()
    moments, hyper = initial_moments(weights["params"]), {"lr": tensor(0.01), "max_grad_norm": tensor(0.5)}
    for batch in torch.randn(50, 4, 3):
        trainable = network.trainable(weights)
        loss = (trainable(batch) - 1).square().mean()
        weights, moments, norm = minimize(loss, trainable, moments, hyper, beta_1=beta_1, epsilon=1e-4)
        reference.zero_grad()
        (module(batch) - 1).square().mean().backward()
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(module.parameters(), 0.5))
        reference.step()
    torch.testing.assert_close(weights["params"], network.initial_weights()["params"])
