"""Under `env.max_action_change`, an agent picks a point in the window that the previous action leaves open.

To the agent, -1 and 1 are the ends of that window, so no action of its own can break the limit, and none is wasted on
being clipped. Replay and the carry hold the actions that were taken, on the scale of the env's bounds.
"""

import torch
from torch import Tensor

from rltrain.specs.action_limit import ActionLimit

_MOST_SQUASHED = 1 - 1e-6


class ActionWindow:
    def __init__(self, limit: ActionLimit, action_columns: slice, squashes: bool) -> None:
        """A carry has the previous action in `action_columns`, and a last column that is 0 at an episode's start.

        An on-policy agent needs the very action that it sampled. If it `squashes`, tanh takes the place of a clip, so
        that the sample can be recovered from the action that was taken.
        """
        self.limit, self._columns, self._squashes = limit, action_columns, squashes
        self._most, self._first = torch.from_numpy(limit.scaled), limit.first_column

    def taken(self, chosen: Tensor, carry: Tensor) -> Tensor:
        (low, high), points = self._ends(carry), chosen[:, self._first :]
        actions = (high + low) / 2 + (high - low) / 2 * (points.tanh() if self._squashes else points)
        return self._joined(chosen, actions.maximum(low).minimum(high))

    def chosen(self, taken: Tensor, carry: Tensor) -> Tensor:
        """The inverse of `taken`."""
        low, high = self._ends(carry)
        points = (2 * taken[:, self._first :] - (high + low)) / (high - low)
        if not self._squashes:
            return self._joined(taken, points.clamp(-1, 1))
        points = points.clamp(-_MOST_SQUASHED, _MOST_SQUASHED)
        return self._joined(taken, ((1 + points) / (1 - points)).log() / 2)

    def _ends(self, carry: Tensor) -> tuple[Tensor, Tensor]:
        previous = carry[:, self._columns][:, self._first :]
        # A limit of 2 spans the whole range.
        most = self._most + 2 * (carry[:, -1:] == 0).float()
        return (previous - most).clamp(min=-1), (previous + most).clamp(max=1)

    def _joined(self, actions: Tensor, continuous: Tensor) -> Tensor:
        return torch.cat([actions[:, : self._first], continuous], dim=1) if self._first else continuous
