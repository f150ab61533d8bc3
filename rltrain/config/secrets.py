"""Keeps `${oc.env:NAME}` unresolved among the arguments of an env, a wrapper or a logger, where it may be a password.

The config holds only the reference, so whatever stores or shows a config is safe. The variable is read when the
object is built. Every other setting is resolved at once, and stored by value.
"""

import functools
import hashlib
import logging
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rltrain.utils.errors import SettingError
from rltrain.utils.redaction import register_secret
from rltrain.utils.trees import TreePath, descend, map_text

# OmegaConf is imported where it is used, since evaluating a run with no references does not need it.
if TYPE_CHECKING:
    from omegaconf import DictConfig

log = logging.getLogger(__name__)

_SECTIONS = ("env", "logger")
_ENV_SETTINGS = (
    *("id", "max_episode_steps", "frame_stack", "vectorized"),
    *("action_bounds", "index_kwarg", "drop_keys", "score", "max_action_change"),
)
"""rltrain reads these itself, and does not pass them to the env."""
_VARIABLE = re.compile(r"\$\{\s*oc\.env\s*:\s*['\"]?([^\s,}'\"]+)")
# Stands for the `$` of a reference until literal text has been escaped. No argument or variable can hold it.
_MARK = "\0"
_HASH_ITERATIONS = 100_000


def resolved(config: "DictConfig") -> dict[str, Any]:
    """The config as plain values. Each reference that remains is complete without the rest of the config."""
    from omegaconf import OmegaConf

    raw: Any = OmegaConf.to_container(config)
    deferring = config
    if variables_in(raw):
        OmegaConf.register_new_resolver("deferred.env", _defer_env, replace=True)
        OmegaConf.register_new_resolver("deferred.decode", _defer_decode, replace=True)
        renamed = functools.partial(re.sub, r"\$\{\s*oc\.(env|decode)\s*:", r"${deferred.\1:")
        deferring = OmegaConf.create(map_text(lambda _, text: renamed(text), raw))
        OmegaConf.copy_cache(config, deferring)
    plain = {name: _plain((deferring if name in _SECTIONS else config)[name]) for name in raw}
    finished: dict[str, Any] = map_text(functools.partial(_finish_reference, config), plain)
    return finished


def escaped(text: str) -> str:
    """Protects literal text from OmegaConf, which halves the backslashes before a `${` and takes an odd one for an escape."""
    return re.sub(rf"(\\*)(\$\{{|{_MARK})", lambda m: 2 * m[1] + ("$" if m[2] == _MARK else r"\${"), text)


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and bool(_VARIABLE.search(value))


def variables_in(node: Any) -> list[str]:
    names: set[str] = set()
    map_text(lambda _, text: names.update(_VARIABLE.findall(text)), node)
    return sorted(names)


def value_of(key: str, reference: str) -> Any:
    """Reads the variables. From then on, this process's messages show the reference in place of their values."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    names = variables_in(reference)
    for name in names:
        register_secret(name)
    try:
        return _plain(OmegaConf.create([reference])[0])
    except OmegaConfBaseException as error:
        if missing := [name for name in names if name not in os.environ]:
            raise SettingError(key, f"needs the environment variable {missing[0]}, which is not set.") from None
        raise SettingError(key, f"{reference} cannot be read: {str(error).splitlines()[0]}") from None


def revealed(config: Any) -> Any:
    """A copy with each reference replaced by its value, to compare and never to store. A missing variable is refused."""
    return map_text(lambda path, text: value_of(_key(path), text) if is_reference(text) else text, config)


def salted_digests(node: Any) -> dict[str, str]:
    """For each variable that `node` refers to, a digest that shows later whether it has changed."""
    salt = os.urandom(16)
    return {name: f"{salt.hex()}:{_digest(os.environ.get(name), salt)}" for name in variables_in(node)}


def warn_of_changed_variables(node: Any, provenance: Mapping[str, Any]) -> None:
    """`provenance` is that of a run's summary. The comparison is with the run's latest start."""
    digests = [provenance, *provenance.get("resumes", ())][-1].get("variables", {})
    for name in sorted(digests.keys() & variables_in(node)):
        salt, digest = digests[name].split(":")
        if _digest(os.environ.get(name), bytes.fromhex(salt)) != digest:
            log.warning("The environment variable %s has changed since this run last trained.", name)


def comparison_tags(node: Any) -> dict[str, str]:
    """For telling whether two runs had the same value, which digests with different salts cannot show.

    A tag has only 16 bits, so that it cannot confirm a guess at a password.
    """
    return {name: _digest(os.environ.get(name), f"rltrain/{name}".encode())[:4] for name in variables_in(node)}


@functools.cache
def _digest(value: str | None, salt: bytes) -> str:
    return hashlib.pbkdf2_hmac("sha256", repr(value).encode(), salt, _HASH_ITERATIONS).hex()


def _defer_env(name: str, *default: Any) -> str:
    return f"{_MARK}{{oc.env:{','.join([name, *map(_as_argument, default)])}}}"


def _defer_decode(text: Any, _parent_: Any, _node_: Any) -> Any:
    from omegaconf.resolvers import oc

    if _MARK in str(text):
        return f"{_MARK}{{oc.decode:{_as_argument(text)}}}"
    return oc.decode(text, _parent_, _node_)


def _as_argument(value: Any) -> str:
    if not isinstance(value, str):
        return "null" if value is None else str(value)
    if value.startswith(_MARK) and value.endswith("}"):
        return value
    return f'"{value}"' if "'" in value else f"'{value}'"


def _finish_reference(config: "DictConfig", path: TreePath, text: str) -> Any:
    if _MARK not in text:
        return text
    key = _key(path)
    if key in ("env.kwargs", "env.eval_kwargs"):
        raise SettingError(key, "cannot come from one environment variable. Give each argument a variable of its own.")
    reference = escaped(text)
    if not _is_argument(path):
        return value_of(key, reference)
    if all(name in os.environ for name in variables_in(reference)):
        expected = descend(config, path)
        if not is_reference(reference) or repr(value_of(key, reference)) != repr(_plain(expected)):
            raise SettingError(key, "cannot be stored without its variable's value. Use ${oc.env:NAME} directly.")
    return reference


def _is_argument(path: TreePath) -> bool:
    names_a_class = re.fullmatch(r".*\._target_|env\.wrappers(\.\d+)?", _key(path))
    return not (names_a_class or (path[0] == "env" and path[1] in _ENV_SETTINGS))


def _plain(value: Any) -> Any:
    from omegaconf import OmegaConf

    return OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if OmegaConf.is_config(value) else value


def _key(path: TreePath) -> str:
    return ".".join(map(str, path))
