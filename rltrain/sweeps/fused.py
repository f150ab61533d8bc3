"""`hydra/launcher=fused`: jobs that differ only in numbers train together, in this process."""

import contextlib
import functools
import json
import math
from collections import defaultdict
from collections.abc import Sequence

from rltrain.imports import require_extra
from rltrain.runs.signals import Stopped, StopRequest
from rltrain.settings import Count, check
from rltrain.sweeps.manifest import Job, Manifest
from rltrain.sweeps.task import train_job

_SHARE_OF_MEMORY = 0.7
# Jobs in a stack wait for each other, so they must update equally often.
_PACE = ("buffer.epochs", "agent.actor_every_updates")


class FusedLauncher:
    def __init__(self, max_jobs: int) -> None:
        require_extra("fused", "hydra/launcher", "fused")
        self._max_jobs = check("hydra.launcher.max_jobs", max_jobs, Count)

    def train(self, manifest: Manifest, jobs: Sequence[Job]) -> None:
        from rltrain.execution.lockstep import Seat, run_in_lockstep

        def run(seat: Seat) -> None:
            with contextlib.suppress(Stopped):
                train_job(manifest, seat.name, seat=seat)

        waiting, stop = {job.name for job in jobs}, StopRequest()
        with stop.listening():
            for names in self._groups(manifest, jobs):
                stop.is_deferred = False
                seats = [Seat(name, n, len(names), stop, run) for n, name in enumerate(names) if name in waiting]
                run_in_lockstep(seats, stop, functools.partial(_note_stack, manifest))
                if stop.is_set():
                    raise Stopped(stop.signal)

    def _groups(self, manifest: Manifest, jobs: Sequence[Job]) -> list[list[str]]:
        """A stopped job gets its old seat, among as many as before, since both can change its last bits."""
        stopped = {job.name for job in jobs if manifest.folder_of(job).checkpoints.states()}
        groups = [names for names in manifest.stacks if stopped & set(names) and len(names) <= self._max_jobs]
        alike = defaultdict(list)
        for job in (job for job in jobs if not any(job.name in names for names in groups)):
            alike[_shape_of(job)].append(job)
        for members in alike.values():
            count = math.ceil(len(members) / self._most_jobs(members))
            for index in range(count):
                groups.append(
                    [job.name for job in members[index * len(members) // count : (index + 1) * len(members) // count]]
                )
                _note_stack(manifest, groups[-1])
        return groups

    def _most_jobs(self, members: Sequence[Job]) -> int:
        from rltrain.config.assembly import rehearse
        from rltrain.replay.memory import memory_limit

        needed = rehearse(members[0].config) if len(members) > 1 else 0
        return int(max(1, min(self._max_jobs, _SHARE_OF_MEMORY * memory_limit() // max(1, needed))))


def _shape_of(job: Job) -> str:
    """Leaves out the numbers of the agent and of replay. The traces will show any that shape the update."""
    from rltrain.config.saved import DEVICE_KEYS, flat_settings, is_free

    def matters(key: str, value: object) -> bool:
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if key.startswith(("agent.", "buffer.")) and key not in (*_PACE, "buffer.capacity"):
            return not (is_number or key.startswith("buffer.per."))
        return key != "seed" and (not is_free(key) or key in DEVICE_KEYS)

    return json.dumps({k: v for k, v in flat_settings(job.config).items() if matters(k, v)}, sort_keys=True)


def _note_stack(manifest: Manifest, names: list[str]) -> None:
    manifest.stacks = [*(other for other in manifest.stacks if not set(other) & set(names)), names]
    manifest.save()
