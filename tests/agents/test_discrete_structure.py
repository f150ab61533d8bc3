"""`auto`'s weights that are shared across rows, and its discrete dimensions that are conditioned on earlier ones."""

import itertools

import pytest
import torch
from gymnasium import spaces

from rltrain import Encoder
from rltrain.learning import rules
from rltrain.networks.control_heads import FactoredCritics
from rltrain.networks.encoders import building
from rltrain.networks.inputs import ImageSpace
from rltrain.networks.noise import Noise
from rltrain.networks.rows import count_rows
from rltrain.specs.actions import ActionLayout

THREE_DIMS = ActionLayout((3, 3, 2), 0)


def box(*shape):
    return spaces.Box(-1, 1, shape)


def critics_for(space, layout, *random_parts, count=1, encoder=Encoder):
    """Parameters whose names contain one of `random_parts` are drawn afresh, since outputs start at 0."""
    torch.manual_seed(0)
    critics = FactoredCritics(lambda space: encoder(space, hidden=[8]), space, layout, count, pick_actions=True)
    for name, parameter in critics.requires_grad_(False).named_parameters():
        if any(part in name for part in random_parts):
            parameter.normal_()
    return critics


@pytest.mark.parametrize(
    ("space", "sizes", "rows"),
    [
        (box(30, 4), (30,), 30),
        (box(4, 30), (2, 31), 30),
        (box(7, 8), (8,), 7),
        (spaces.Dict(a=box(11), b=box(10), c=box(10)), (11,), 10),
        (box(10, 3), (6,) * 10, 10),
        (box(4, 8), (4,), None),
        (box(30, 4), (29,), None),
        (box(30, 4), (34,), None),
        (box(30, 4), (), None),
        (ImageSpace(0, 1, (1, 7, 7)), (7,), None),
    ],
)
def test_rows_are_an_axis_that_lines_up_with_the_actions(space, sizes, rows):
    assert count_rows(space, ActionLayout(sizes, 1)) == rows


@pytest.mark.parametrize(
    ("sizes", "moved"),
    [((6,), [2]), ((7,), [2, 3]), ((3, 6), [5]), ((6, 6), [2, 8]), ((3, *[2] * 6), [7, 8])],
)
def test_a_row_scores_its_own_actions_in_every_form_of_table(sizes, moved):
    space = spaces.Tuple([box(6, 3), box(3, 6), box(6), box(12)])
    critics = critics_for(space, ActionLayout(sizes, 0), "rows.output")
    # The first observation is blank, and each later one has an entry in row 2 of one leaf.
    parts = [torch.zeros(5, *leaf.shape) for leaf in space]
    parts[0][1, 2, 1] = parts[1][2, 1, 2] = parts[2][3, 2] = parts[3][4, 5] = 1
    blank, *others = critics(tuple(parts), None).advantages[:, 0]
    assert [((other - blank).abs() > 1e-6).nonzero().ravel().tolist() for other in others] == [moved] * 4


def test_reordering_the_rows_reorders_their_advantages_which_also_depend_on_the_rest():
    critics = critics_for(spaces.Tuple([box(6, 3), box(5)]), ActionLayout((6,), 0), "rows.output")
    table, rest, order = torch.randn(1, 6, 3), torch.randn(1, 5), torch.randperm(6)
    advantages = critics((table, rest), None).advantages
    assert torch.allclose(critics((table[:, order], rest), None).advantages, advantages[..., order], atol=1e-6)
    assert not torch.allclose(critics((table, -rest), None).advantages, advantages, atol=1e-3)


def test_the_first_revision_has_neither_part_and_a_users_encoder_is_not_bypassed():
    class Own(Encoder):
        def forward(self, observations):
            return super().forward(-observations)

    def parts(**options):
        critics = critics_for(box(6, 3), ActionLayout((6, 2), 0), **options)
        return {name.split(".")[2] for name in critics.state_dict() if name != "centre"} - {"body", "layers", "output"}

    assert (parts(), parts(encoder=Own)) == ({"rows", "conditioner"}, {"conditioner"})
    with building(1):
        assert not parts()


def test_picking_dimensions_in_order_finds_the_best_legal_joint_action_whose_value_is_v():
    q = critics_for(box(4), THREE_DIMS, "output", "conditioner")(torch.randn(50, 4), None)
    masks = torch.rand(50, 8) < 0.6
    masks[:, [0, 4, 7]] = True
    actions = torch.tensor(list(itertools.product(range(3), range(3), range(2))))
    values = torch.cat([rules.factored_q(THREE_DIMS, q, action.expand(50, 3), masks) for action in actions], dim=1)
    best, index = values.where(masks[:, actions + torch.tensor([0, 3, 6])].all(2), -torch.inf).max(1)
    assert torch.equal(rules.greedy(THREE_DIMS, q, masks), actions[index])
    assert torch.allclose(rules.double_q_value(THREE_DIMS, q, q, masks)[:, 0], best)
    # No sum of independent terms has this interaction between the first two dimensions.
    table = values.view(50, 3, 3, 2)[masks.all(1), ..., 0]
    assert (table[:, 0, 0] + table[:, 1, 1] - table[:, 0, 1] - table[:, 1, 0]).abs().max() > 0.01
    assert torch.equal(rules.factored_q(THREE_DIMS, q, actions[index], masks & False), q.value)


def test_later_dimensions_respond_to_one_that_explores():
    q = critics_for(box(4), THREE_DIMS, "conditioner", count=2)(torch.randn(50, 4), None)
    # Random scores that favour the last value, and coins that make only the first dimension explore.
    noise = Noise({"uniform": torch.cat([torch.arange(8.0).repeat(50), torch.tensor([0.0, 1, 1]).repeat(50)])})
    explored = rules.epsilon_greedy(THREE_DIMS, q, None, noise, torch.tensor(0.5))
    assert torch.equal(explored, rules.greedy(THREE_DIMS, q, (torch.arange(8) >= 2).expand(50, 8)))
    assert not torch.equal(explored[:, 1:], rules.greedy(THREE_DIMS, q, None)[:, 1:])
