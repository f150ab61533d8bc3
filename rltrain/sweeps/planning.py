"""Validates a batch of jobs, and finds each one's folder by its config."""

import contextlib
import itertools
import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from rltrain.config.comparing import flat_settings, is_free
from rltrain.config.parsing import parse
from rltrain.config.secrets import revealed
from rltrain.run.assembly import dry_run
from rltrain.run.job import job_of
from rltrain.storage.manifest import Job, Manifest
from rltrain.utils.budget import Budget
from rltrain.utils.errors import RltrainError, SettingError
from rltrain.utils.overrides import typed_values, varying_keys
from rltrain.utils.settings import Natural, check

log = logging.getLogger(__name__)

_VALUE_LENGTH, _NAME_LENGTH = 20, 64


class Planner:
    def __init__(
        self, manifest: Manifest, context: HydraContext, sweep_config: DictConfig, flags: list[str], runs_here: bool
    ) -> None:
        self._flags, self._runs_here = flags, runs_here
        self._manifest, self._loader, self._sweep_config = manifest, context.config_loader, sweep_config
        self._checked = {_identity(job.config | {"seed": 0}) for job in manifest.jobs.values()}
        self._by_other_overrides: dict[tuple[str, ...], Job] = {}
        """Jobs that differ in nothing but the seed are composed once, since that is slow."""

    def draft(self, overrides: Sequence[str]) -> Job:
        """A validated job with no folder yet. Raises whatever would refuse it."""
        typed, complete = typed_values(overrides), self._manifest.with_defaults(overrides)
        seed, arguments = typed.get("seed", ""), [*self._flags, *complete]
        others = tuple(word for word in overrides if word != f"seed={seed}")
        if seed.isdecimal() and (alike := self._by_other_overrides.get(others)):
            config = alike.config | {"seed": check("seed", int(seed), Natural)}
            return replace(alike, config=config, command=["rltrain", *arguments], overrides=list(overrides))
        composed = self._loader.load_sweep_config(self._sweep_config, complete)
        # A config may refer to Hydra's own keys.
        HydraConfig.instance().set_config(composed)
        with read_write(composed), open_dict(composed):
            del composed["hydra"]
        job = job_of(composed, arguments)
        requested = parse(job.config, typed)
        job = replace(job, config=requested.to_dict(), overrides=list(overrides))
        if (identity := _identity(job.config | {"seed": 0})) not in self._checked:
            dry_run(requested, self._runs_here)
            self._checked.add(identity)
        if not re.search(r"\$\{[^}]*(seed|hydra:|now:)", str(OmegaConf.to_container(composed))):
            self._by_other_overrides[others] = job
        return job

    def plan(self, batch: Sequence[Sequence[str]]) -> list[Job]:
        """Records nothing unless every job is valid."""
        swept, drafts = varying_keys([typed_values(overrides) for overrides in batch]), []

        def shown(overrides: Sequence[str]) -> str:
            return " ".join(f"{key}={value}" for key, value in typed_values(overrides).items() if key in swept)

        for overrides in batch:
            try:
                drafts.append(self.draft(overrides))
            except RltrainError as error:
                named = f" This one is: {shown(overrides)}" if swept else ""
                raise RltrainError(f"{error}\nNo job was started.{named}") from None
        self.place(drafts)
        if repeats := [job for job in drafts if self._manifest.jobs[job.name] is not job]:
            twins = f"`{shown(repeats[0].overrides)}` and `{shown(self._manifest.jobs[repeats[0].name].overrides)}`"
            log.warning(
                "%d of the jobs have the same settings as another, and run once: such as %s.", len(repeats), twins
            )
        return drafts

    def place(self, drafts: Sequence[Job], stem: str = "") -> None:
        """Names each job after the folder that has its config, or one that it can extend, or a new one."""
        manifest, typed = self._manifest, [typed_values(draft.overrides) for draft in drafts]
        swept = varying_keys(typed)
        earlier = [typed_values(job.overrides) for job in manifest.jobs.values()]
        keys = ["trial", *swept] if stem else varying_keys(earlier + typed)
        names = {_identity(job.config): job.name for job in manifest.jobs.values()}
        claimed = {names.get(_identity(draft.config)) for draft in drafts}
        extendable = defaultdict(list)
        # A trial may go on with its own folders alone.
        prefix = f"trial-{stem}" if stem else ""
        for job in manifest.jobs.values():
            if job.name not in claimed and job.name.startswith(prefix):
                extendable[_identity(job.config, swept)].append(job)
        taken = {name.lower() for name in manifest.jobs}
        for draft, values in zip(drafts, typed, strict=True):
            if (identity := _identity(draft.config)) not in names:
                alike = extendable[_identity(draft.config, swept)]
                if shorter := [job for job in alike if self._can_extend(job, draft)]:
                    alike.remove(longest := max(shorter, key=_budget))
                    names[identity] = longest.name
                else:
                    names[identity] = name_for({"trial": stem} | values, keys, taken)
                    taken.add(names[identity].lower())
            draft.name = names[identity]
            manifest.jobs[draft.name] = draft
        manifest.save()

    def _can_extend(self, job: Job, draft: Job) -> bool:
        # A resume may change the lag, but a job that asks for another one must not get this job's score.
        if draft.config["trainer"]["overlap"] not in ("auto", job.config["trainer"]["overlap"]):
            return False
        new = Budget.stored(draft.config)
        return new.covers_time_of(Budget.stored(job.config)) and self._manifest.least_budget(job) <= new.length


def name_for(values: Mapping[str, str], keys: Sequence[str], taken: Collection[str]) -> str:
    """Such as `alpha-0.4_seed-2`. It has no `=` or comma, so it can be typed in an override without quotes.

    `taken` is in lower case, since some file systems take two spellings for one name.
    """
    words = {key: [word for word in key.split(".") if word != "_target_"] for key in keys}
    endings = Counter(parts[-1] for parts in words.values())
    labels = {key: parts[-1] if endings[parts[-1]] == 1 else ".".join(parts) for key, parts in words.items()}
    parts = {key: f"{_plain(labels[key])}-{_plain(values[key])[-_VALUE_LENGTH:]}" for key in keys if key in values}
    seed = [parts.pop("seed")] if "seed" in parts else []
    name = "_".join(filter(None, ["_".join(parts.values())[:_NAME_LENGTH], *seed]))
    # Windows would drop a final dot.
    name = name.rstrip(".") or "job"
    choices = itertools.chain([name], (f"{name}_{serial}" for serial in itertools.count(2)))
    return next(choice for choice in choices if choice.lower() not in taken)


def _plain(text: str) -> str:
    last_part = text.strip("'\"").replace("\\", "/").rstrip("/").rpartition("/")[2]
    return "x".join(re.findall(r"[A-Za-z0-9_.+-]+", re.sub(r"[\s:]+", "_", last_part))).strip(".") or "none"


def _identity(config: dict[str, Any], swept: Sequence[str] | None = None) -> str:
    """Equal for equal configs. Given the `swept` keys, it leaves out all others that may change on resume."""
    # A value and a reference to a variable that holds it give the same job.
    with contextlib.suppress(SettingError):
        config = revealed(config)
    settings = flat_settings(config)
    if swept is not None:
        compared = tuple(swept)
        settings = {key: value for key, value in settings.items() if not is_free(key) or key.startswith(compared)}
    return json.dumps(settings, sort_keys=True)


def _budget(job: Job) -> int:
    return Budget.stored(job.config).length
