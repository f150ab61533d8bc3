"""The `Learner` for replay on a device."""

from rltrain.replay.device import DeviceReplay
from rltrain.training.learners import ReplayLearner
from rltrain.utils.trees import Array


class DeviceReplayLearner(ReplayLearner):
    """Each update's program also draws its batch and writes its priorities."""

    buffer: DeviceReplay

    def set_gamma(self, gamma: float) -> None:
        super().set_gamma(gamma)
        # Gamma is a constant of the traced draw.
        self._bind()

    def is_finite(self) -> bool:
        return super().is_finite() and not self.buffer.has_diverged

    def _bind(self) -> None:
        self._updater.bind(around=self.buffer.steps_around(self._batch, self._updater.td_errors))
        self.buffer.on_move = self._bind

    def _draw(self) -> None:
        self.buffer.feed_draw()

    def _take_td_errors(self, td_errors: Array) -> None:
        self.buffer.count_priority_update()
