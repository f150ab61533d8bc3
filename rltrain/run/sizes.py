"""Refuses sizes that are each within their range, and together need more memory than there is."""

from rltrain.config.components import Node, naming
from rltrain.learning.model import Model
from rltrain.replay.footprint import check_fits
from rltrain.specs.spaces import space_bytes
from rltrain.system.resources import check_memory
from rltrain.utils.trees import walk

# An activation is kept for the backward pass, has a gradient, and is worked out for the next state too.
_BYTES_PER_ACTIVATION = 16
# A round is held as it is collected, while it grows, and again as a rollout.
_COPIES_OF_A_ROUND = 3


def check_sizes(config: Node, model: Model) -> None:
    spec, sampler, buffer, batch = model.spec, config["sampler"], config["buffer"], config["trainer"]["batch_size"]
    mask_size = spec.mask_size if model.has_masks else 0
    transition = 2 * (space_bytes(spec.observation_space) + mask_size) + space_bytes(spec.agent_action_space) + 32
    steps = sampler["steps_per_collect"] * sampler["num_envs"]
    if not model.agent.is_on_policy:
        steps = min(steps, config["trainer"]["total_steps"])
    per_step = _COPIES_OF_A_ROUND * transition + 16 * buffer.get("epochs", 0)
    check_memory("sampler.steps_per_collect", f"a round of {steps:,} steps", steps * per_step)
    units = sum(array.size for path, array in walk(model.arrays(optimizers=False)) if str(path[-1]).endswith("bias"))
    quantiles = getattr(model.agent, "quantiles", 1)
    per_row = 5 * transition + _BYTES_PER_ACTIVATION * quantiles * (units + quantiles)
    check_memory("trainer.batch_size", f"an update on {batch:,} transitions", batch * per_row)
    if isinstance(buffer.get("capacity"), int) and config["trainer"]["total_steps"]:
        with naming("buffer", buffer):
            stack = config["env"].get("frame_stack", 1)
            check_fits(spec.observation_space, spec.agent_action_space, buffer["capacity"], stack, mask_size)
