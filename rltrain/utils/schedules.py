"""Values that change over a run, as functions of a clock's reading. After `LinearSchedule` in dqn_zoo."""

from itertools import pairwise


class Piecewise:
    """Linear between the points `(time, value)`, and constant after the last. Two points at one time make a jump.

    Time is on whichever clock the owner of the schedule reads: `progress`, a count of updates, or of env steps.
    """

    def __init__(self, *points: tuple[float, float]) -> None:
        if len(points) < 2 or any(later < earlier for (earlier, _), (later, _) in pairwise(points)):
            raise ValueError(f"A schedule needs at least two points, in order of time, and got {points}.")
        self._segments = [(t0, t1, t1 - t0, v0, v1 - v0) for (t0, v0), (t1, v1) in pairwise(points)]

    def __call__(self, time: float) -> float:
        for start, end, duration, value, change in self._segments:
            if time < end:
                return value + change * ((time - start) / duration)
        return value + change
