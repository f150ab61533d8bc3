"""Spares Hydra and OmegaConf the work that they would repeat in each of the suite's hundreds of tiny runs.

A test's own files are known by their text, so one that edits a file gets what it wrote. Commands in a process of
their own go without all this.
"""

import copy
import functools
import pickle
from pathlib import Path

from hydra._internal import defaults_list
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf, _utils, base


def install():
    _parse_each_file_once()
    _write_each_config_once()
    _parse_each_override_once()
    _list_each_choice_of_files_once()
    _merge_each_list_of_files_once()
    # The grammar of interpolations.
    base.parse = _utils.parse = functools.cache(base.parse)
    # Hydra copies its whole store for each composition, and then again each config that it takes from it.
    ConfigStore.__deepcopy__ = lambda store, memo: store
    base.Metadata.__deepcopy__ = _copy_metadata


def _parse_each_file_once():
    load, parsed = OmegaConf.load, {}

    def load_once(file):
        is_path = isinstance(file, str | Path)
        text = Path(file).read_text(encoding="utf-8") if is_path else file.read()
        if text not in parsed:
            # From the file itself, which an error names.
            if not is_path:
                file.seek(0)
            parsed[text] = pickle.dumps(load(file))
        return pickle.loads(parsed[text])

    OmegaConf.load = staticmethod(load_once)


def _write_each_config_once():
    to_yaml, written = OmegaConf.to_yaml, {}

    def to_yaml_once(config, **options):
        if options or not isinstance(config, dict):
            return to_yaml(config, **options)
        key = repr(config)
        if key not in written:
            written[key] = to_yaml(config)
        return written[key]

    OmegaConf.to_yaml = staticmethod(to_yaml_once)


def _parse_each_override_once():
    parse, parsed = OverridesParser.parse_rule, {}

    def parse_once(parser, text, rule_name):
        if (text, rule_name) not in parsed:
            parsed[text, rule_name] = parse(parser, text, rule_name)
        return copy.deepcopy(parsed[text, rule_name])

    OverridesParser.parse_rule = parse_once


def _contents(repo):
    """What the config files hold, or None if that is not known."""
    contents = []
    for source in repo.get_sources():
        if source.scheme() == "file":
            contents += [(file, file.read_bytes()) for file in Path(source.path).rglob("*.yaml") if file.is_file()]
        elif source.full_path() not in ("pkg://hydra.conf", "pkg://rltrain.conf", "structured://"):
            return None
        contents.append(source.full_path())
    return repr(contents)


def _list_each_choice_of_files_once():
    create, create_map, listed = defaults_list._create_defaults_list, defaults_list._create_interpolation_map, {}

    def list_once(repo, config_name, overrides, **options):
        def choices():
            return {name: value for name, value in vars(overrides).items() if name != "config_overrides"}

        if not (contents := _contents(repo)) or "oc.env" in contents:
            return create(repo, config_name, overrides, **options)
        key = repr((contents, config_name, choices(), options))
        if key not in listed:
            # Hydra notes in `overrides` what it has chosen.
            listed[key] = pickle.dumps((create(repo, config_name, overrides, **options), choices()))
        result, chosen = pickle.loads(listed[key])
        vars(overrides).update(chosen)
        return result

    def map_if_used(overrides, defaults, self_added):
        return create_map(overrides, defaults, self_added) if "${" in repr(defaults) else None

    defaults_list._create_defaults_list, defaults_list._create_interpolation_map = list_once, map_if_used


def _merge_each_list_of_files_once():
    merge, merged = ConfigLoaderImpl._compose_config_from_defaults_list, {}

    def merge_once(loader, defaults, repo):
        if not (contents := _contents(repo)):
            return merge(loader, defaults, repo)
        key = repr((contents, defaults))
        if key not in merged:
            merged[key] = pickle.dumps(merge(loader, defaults, repo))
        return pickle.loads(merged[key])

    ConfigLoaderImpl._compose_config_from_defaults_list = merge_once


def _copy_metadata(metadata, memo):
    """Every value in a config has one of these. Only two of its fields can change in place."""
    twin = object.__new__(type(metadata))
    vars(twin).update(vars(metadata), flags=dict(metadata.flags))
    cache = metadata.resolver_cache
    twin.resolver_cache = copy.deepcopy(cache, memo) if cache else cache.copy()
    return twin
