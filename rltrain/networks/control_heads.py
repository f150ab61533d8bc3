"""Networks of actors and critics."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from rltrain.networks.conditioning import Conditioner, Conditioning, is_conditioned
from rltrain.networks.encoders import (
    Encoder,
    EncoderFactory,
    can_be_split,
    feature_size,
    is_as_built,
    is_first_revision,
)
from rltrain.networks.inputs import ImageSpace
from rltrain.networks.layers import dense, renormalized
from rltrain.networks.rows import WIDTH, RowNetwork, count_rows
from rltrain.networks.slopes import Slopes
from rltrain.specs.actions import ActionLayout
from rltrain.specs.spaces import Space, space_tree
from rltrain.utils.trees import Tree, leaves

_HIDDEN_AFTER_OWN_ENCODER = [256]
# Adam moves each weight by about its learning rate, which at a gain of 1 would drown the small gaps between actions.
OUTPUT_GAIN = 0.1


def _is_split(encoder: nn.Module) -> TypeGuard[Encoder]:
    return isinstance(encoder, Encoder) and (is_first_revision() or can_be_split(encoder))


def actor_network(encoder: EncoderFactory, space: Space, outputs: int, renorm: bool = False) -> nn.Module:
    """With `renorm`, the built-in encoder's dense layers become CrossQ's. A user's encoder is left as it is."""
    body = encoder(space)
    if renorm and _is_split(body):
        body = nn.Sequential(body.body, renormalized(feature_size(body.body, space), body.hidden, body.activation))
    return nn.Sequential(body, nn.Linear(feature_size(body, space), outputs))


def _log_std(layout: ActionLayout, initial: float) -> nn.Parameter | None:
    return nn.Parameter(torch.full((layout.continuous_dims,), initial)) if layout.continuous_dims else None


class StochasticPolicy(nn.Module):
    """Gives logits followed by means, and log standard deviations that are the same in every state."""

    def __init__(self, encoder: EncoderFactory, space: Space, layout: ActionLayout) -> None:
        super().__init__()
        self.layers = actor_network(encoder, space, layout.mask_size + layout.continuous_dims)
        self.log_std = _log_std(layout, -1.0)

    def forward(self, observations: Tree) -> tuple[Tensor, Tensor | None]:
        # The floor keeps the loss bounded where the data's own policy has no noise.
        return self.layers(observations), None if self.log_std is None else self.log_std.clamp(-5, 1)


class TwinCritics(nn.Module):
    """Two values of a continuous action, as [batch, 2]."""

    def __init__(
        self, encoder: EncoderFactory, space: Space, actions: int, hidden: Sequence[int] | None, renorm: bool
    ) -> None:
        super().__init__()
        self.critics = nn.ModuleList(_Critic(encoder(space), space, actions, hidden, renorm) for _ in range(2))

    def forward(self, observations: Tree, actions: Tensor, count: int = 2) -> Tensor:
        critics = list(self.critics)[:count]
        return torch.cat([critic(observations, actions) for critic in critics], dim=1)


class _Critic(nn.Module):
    """The action joins before the built-in encoder's dense layers, or after the whole of a user's encoder."""

    def __init__(
        self, encoder: nn.Module, space: Space, actions: int, hidden: Sequence[int] | None, renorm: bool
    ) -> None:
        super().__init__()
        built_in = encoder if _is_split(encoder) else None
        self.body = built_in.body if built_in else encoder
        widths = hidden or (built_in and built_in.hidden) or _HIDDEN_AFTER_OWN_ENCODER
        inputs = feature_size(self.body, space) + actions
        activation = built_in.activation if built_in else "relu"
        if renorm:
            layers = renormalized(inputs, widths, activation)
        else:
            layers = dense(inputs, widths, activation, built_in and built_in.norm)
        self.layers = layers.append(nn.Linear(widths[-1], 1))

    def forward(self, observations: Tree, actions: Tensor) -> Tensor:
        value: Tensor = self.layers(torch.cat([self.body(observations), actions], dim=1))
        return value


class FactoredQ(NamedTuple):
    """Each tensor begins with [batch, critics]."""

    value: Tensor
    log_error_scale: Tensor
    """The log of the predicted size of the TD error."""
    advantages: Tensor
    """One for each value of each discrete dimension."""
    conditioning: Sequence[Conditioning] = ()
    """For each critic, how the advantages change with the values of earlier dimensions, if they do."""
    short: "FactoredQ | None" = None
    """The same for a shorter horizon, if the critics have that head."""

    @property
    def horizons(self) -> list["FactoredQ"]:
        return [self, self.short] if self.short else [self]


class FactoredCritics(nn.Module):
    """Critics for any action space, which take the continuous dimensions as input.

    Values are offsets from `centre`, which an agent may keep at the mean of its targets. The layers would otherwise
    spend their precision on a constant that may be hundreds of times what an action changes.

    Critics that `pick_actions` also share weights across rows, and condition each discrete dimension on earlier ones.
    Where all dimensions are continuous, they have a second head, for a shorter horizon.
    """

    centre: Tensor

    def __init__(
        self,
        encoder: EncoderFactory,
        space: Space,
        layout: ActionLayout,
        count: int,
        pick_actions: bool = False,
        extra_inputs: int = 0,
        limits: int = 0,
    ) -> None:
        """`extra_inputs` is how many more numbers come with the continuous action."""
        super().__init__()
        is_plain = is_first_revision() or not pick_actions
        self.horizons = 1 if is_plain or layout.discrete_sizes else 2
        self.critics = nn.ModuleList(
            _FactoredCritic(encoder(space), space, layout, is_plain, extra_inputs, self.horizons, limits)
            for _ in range(count)
        )
        self.register_buffer("centre", torch.zeros(()))

    def forward(self, observations: Tree, continuous: Tensor | None, *offsets: Tensor) -> FactoredQ:
        """Critics that were built for `limits` also take the offsets of those limits' multipliers."""
        results = (critic(observations, continuous, *offsets) for critic in self.critics)
        outputs, conditioning = zip(*results, strict=True)
        output = torch.stack(outputs, dim=1)
        q = FactoredQ(self.centre + output[..., 0] * OUTPUT_GAIN, output[..., 1], output[..., 2:] * OUTPUT_GAIN)
        if self.horizons == 2:
            q = q._replace(advantages=output[..., 4:])
            return q._replace(short=q._replace(value=output[..., 2] * OUTPUT_GAIN, log_error_scale=output[..., 3]))
        return q._replace(conditioning=tuple(filter(None, conditioning)))


def body_and_layers(encoder: nn.Module, after_own: Sequence[int]) -> tuple[nn.Module, Sequence[int], Any, Any]:
    """The part that reads the observation, and the widths, activation and norm of the layers where other inputs join."""
    if can_be_split(encoder):
        return encoder.body, encoder.hidden, encoder.activation, encoder.norm
    return encoder, after_own, "relu", nn.LayerNorm


class _FactoredCritic(nn.Module):
    def __init__(
        self,
        encoder: nn.Module,
        space: Space,
        layout: ActionLayout,
        is_plain: bool,
        extra_inputs: int,
        horizons: int,
        limits: int,
    ) -> None:
        super().__init__()
        self.body, widths, activation, norm = body_and_layers(encoder, _HIDDEN_AFTER_OWN_ENCODER)
        # A user's encoder must be the only reader of the observation.
        rows = None if is_plain or self.body is encoder else count_rows(space, layout)
        inputs = feature_size(self.body, space) + layout.continuous_dims + extra_inputs + (WIDTH if rows else 0)
        self.layers = dense(inputs, widths, activation, norm)
        size = [inputs, *widths][-1]
        self.output = nn.Linear(size, 2 * horizons + layout.mask_size)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)
        self.rows = RowNetwork(space, layout, rows, size) if rows else None
        self.conditioner = Conditioner(layout, size, OUTPUT_GAIN) if is_conditioned(layout) and not is_plain else None
        self.limit_slopes = Slopes(size, self.output.out_features, limits) if limits else None
        self.row_limit_slopes = Slopes(size, WIDTH, limits) if limits and rows else None

    def forward(self, observations: Tree, continuous: Tensor | None, *offsets: Tensor) -> Any:
        inputs = [self.body(observations), *([] if continuous is None else [continuous])]
        if self.rows:
            encoded = self.rows.encode(observations)
            inputs.append(encoded.relu().mean(1))
        features = self.layers(torch.cat(inputs, dim=1) if len(inputs) > 1 else inputs[0])
        output = self.output(features)
        if self.limit_slopes:
            output = output + self.limit_slopes(features, *offsets)
        if self.row_limit_slopes:
            encoded = encoded + self.row_limit_slopes(features, *offsets)[:, None]
        if self.rows:
            output = self.rows.add_scores(output, encoded, features)
        return output, self.conditioner(features) if self.conditioner else None


class PolicyAndValue(nn.Module):
    """Gives logits and means, log standard deviations, and a value. Only images share their encoder."""

    def __init__(self, encoder: EncoderFactory, space: Space, layout: ActionLayout, initial_log_std: float) -> None:
        super().__init__()
        has_images = any(isinstance(leaf, ImageSpace) for leaf in leaves(space_tree(space)))
        self.encoders = nn.ModuleList(encoder(space) for _ in range(1 if has_images else 2))
        built_in = [body for body in self.encoders if isinstance(body, Encoder)]
        if not has_images:
            for body in built_in:
                # While rewards are flat, advantages are mere value errors, and a ReLU policy often stops exploring.
                body.default_to("tanh")
        self.policy = nn.Linear(feature_size(self.encoders[0], space), layout.mask_size + layout.continuous_dims)
        self.value = nn.Linear(feature_size(self.encoders[-1], space), 1)
        self.log_std = _log_std(layout, initial_log_std)
        gains = {layer: math.sqrt(2) for body in built_in for layer in body.modules() if is_as_built(layer)}
        gains |= {self.policy: 0.01, self.value: 1.0}
        for layer, gain in gains.items():
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, gain)
                nn.init.zeros_(layer.bias)

    def forward(self, observations: Tree) -> tuple[Tensor, Tensor | None, Tensor]:
        features = [encoder(observations) for encoder in self.encoders]
        return self.policy(features[0]), self.log_std, self.value(features[-1])
