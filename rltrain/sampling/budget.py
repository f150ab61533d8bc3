"""How many faults a run puts up with."""

import logging
from dataclasses import dataclass

from rltrain.errors import EnvError

log = logging.getLogger(__name__)

_FAULTS_TO_JUDGE_BY = 10


@dataclass
class FaultBudget:
    max_restarts: int
    max_fault_rate: float
    restarts: int = 0
    engine_faults: int = 0
    """Episodes that an engine gave up by itself, with a status code of its own."""

    def charge_restart(self, report: str) -> None:
        if self.restarts >= self.max_restarts:
            spent = f"\nAll {self.max_restarts} of sampler.max_restarts are used." if self.max_restarts else ""
            raise EnvError(report + spent)
        self.restarts += 1
        log.warning("%s\nRebuilding it: restart %d of %d.", report, self.restarts, self.max_restarts)

    def charge_engine_fault(self, report: str, whole_episodes: int) -> None:
        self.engine_faults += 1
        ended = self.engine_faults + whole_episodes
        if self.engine_faults >= _FAULTS_TO_JUDGE_BY and self.engine_faults > self.max_fault_rate * ended:
            raise EnvError(
                f"{report}\nFaults have ended {self.engine_faults} of {ended} episodes, which is more than "
                f"sampler.max_fault_rate ({self.max_fault_rate:g})."
            )
        if self.engine_faults == 1:
            log.warning("%s\nResetting it. Further faults are counted in train/ or eval/engine_faults.", report)
