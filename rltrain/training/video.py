"""Records a video of one greedy episode, as a GIF."""

import io
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from rltrain.sampler.core import DirectSamplerCore
from rltrain.training.evaluation import Controller, own_randomness
from rltrain.utils.errors import SettingError, describe
from rltrain.utils.imports import require_extra

if TYPE_CHECKING:
    from PIL import Image

_MOST_FRAMES, _LONGEST_SIDE = 300, 400
_FRAME_MILLISECONDS, _SHORTEST_MILLISECONDS = 40, 4000


class Camera:
    def __init__(self, core: DirectSamplerCore, controller: Controller, max_steps: int, key: str) -> None:
        """`key` is the setting that asked for a video."""
        self._core, self._controller, self._max_steps, self._key = core, controller, max_steps, key

    def record(self, pause: Callable[[], bool] = lambda: False) -> bytes:
        """A long episode is sped up, by keeping every second frame, then every fourth, and so on."""
        core, stride = self._core, 1
        with own_randomness(core.episodes.seed):
            core.rewind()
            frames = [draw(core, self._key)]
            # The sampler resets an env within the step that ends it.
            core.before_reset = lambda: frames.append(draw(core, self._key))
            while core.episodes.steps < self._max_steps and not pause():
                self._controller(core)
                if core.drain_episodes():
                    break
                if core.episodes.steps % stride == 0:
                    frames.append(draw(core, self._key))
                if len(frames) > _MOST_FRAMES:
                    frames[:], stride = frames[::2], 2 * stride
        file, duration = io.BytesIO(), max(_FRAME_MILLISECONDS, _SHORTEST_MILLISECONDS // len(frames))
        frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0)
        return file.getvalue()


def draw(core: DirectSamplerCore, key: str) -> "Image.Image":
    from PIL import Image

    try:
        picture = core.engine.ask(0, "render")
    except Exception as error:
        if "pygame" in str(error):
            require_extra("video", key, "drawing this env")
        raise SettingError(key, f"the env's render() failed with {describe(error)}") from error
    if not (isinstance(picture, np.ndarray) and picture.ndim in (2, 3)):
        raise SettingError(key, "this env's render() gives no picture. It must return an RGB array.")
    is_fractions = picture.dtype.kind == "f" and picture.max() <= 1
    image = Image.fromarray((picture * 255 if is_fractions else picture).astype(np.uint8))
    if (zoom := _LONGEST_SIDE // max(image.size)) > 1:
        return image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return image
