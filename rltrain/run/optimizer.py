"""The `optimizer` section, whose keys are partly rltrain's and partly those of a `torch.optim` class."""

import dataclasses

import torch

from rltrain.config.components import Node, clean, first_parameter, naming, target_of
from rltrain.learning.model import Model
from rltrain.learning.optimizers import OptimizerSettings
from rltrain.utils.errors import SettingError
from rltrain.utils.settings import check

_OWN = {
    field.name: field.type for field in dataclasses.fields(OptimizerSettings) if field.name not in ("kind", "options")
}


def validated_optimizer(node: Node) -> Node:
    kind = target_of("optimizer", node)
    if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        raise SettingError("optimizer._target_", "must be a subclass of torch.optim.Optimizer.")
    if "lr" in node:
        raise SettingError("optimizer.lr", "is not a setting. The learning rate is agent.lr.")
    own = {
        name: check(f"optimizer.{name}", node.get(name, getattr(OptimizerSettings, name)), hint)
        for name, hint in _OWN.items()
    }
    others = {name: value for name, value in node.items() if name not in _OWN and value is not None}
    clean("optimizer", others, (*first_parameter(kind), "lr"))
    return others | own


def use_optimizer(node: Node, model: Model) -> None:
    options = {
        name: tuple(v) if isinstance(v, list) else v for name, v in node.items() if name not in (*_OWN, "_target_")
    }
    settings = OptimizerSettings(
        kind=target_of("optimizer", node), options=options, **{name: node[name] for name in _OWN}
    )
    with naming("optimizer", node):
        if not settings.is_traceable:
            # So that options that it refuses are refused now.
            settings.construct([torch.zeros(1, 1, requires_grad=True)])
        model.use_optimizer(settings)
