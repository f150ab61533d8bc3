"""The loop, and the protocols through which it collects and learns."""

from rltrain.training.settings import TrainerSettings

__all__ = ["TrainerSettings"]
