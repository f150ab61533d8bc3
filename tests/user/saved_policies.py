"""Untrained policies in their saved form, which take no run to make."""

import torch
from support import CPU, composed

from rltrain.config.resolving import resolve
from rltrain.policy.loading import Policy
from rltrain.policy.models import build_model, describe_model
from rltrain.specs.spaces import EnvSpec


def saved_policy(overrides, observations, actions, masks=False):
    spec = EnvSpec(observations, actions)
    config = composed("tuned=none", "normalizer.observations=true", *overrides.split())
    config = resolve(config, spec)
    torch.manual_seed(0)
    description = describe_model(config, spec, masks)
    model = build_model(description, spec, CPU)
    for name, moments in model.state["normalizer"].items():
        moments["scale"].fill_(3 if name != "returns" else 1)
    saved = description | {"weights": model.arrays(optimizers=False), "env_steps": 0, "progress": 1.0}
    return saved, Policy(saved, 0)
