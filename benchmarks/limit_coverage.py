"""How often a limit's 95% upper bound is above the true mean, on simulated episodes.

Each cell has the share with nothing known from training, and then with the worst of 80 training episodes known.

python -m benchmarks.limit_coverage
"""

import numpy as np

from rltrain.report.limits import Measurement
from rltrain.specs.limits import Limit

# A run whose verdict has 240 episodes remembers about this many greedy ones.
REPEATS, EPISODES, TRAINING_EPISODES = 2000, (10, 50, 240), 80


def of_one_step(draw):
    def episodes(random, count):
        sums = draw(random, count)
        return sums, np.ones(count), sums.min(), sums.max()

    return episodes


def long_and_hot(random, count):
    lengths = random.geometric(0.05, count)
    return random.binomial(lengths, np.where(lengths > 50, 0.2, 0.01)).astype(float), lengths, 0, 1


COSTS = {
    "Normal": of_one_step(lambda random, count: random.normal(5, 1, count)),
    "Exponential": of_one_step(lambda random, count: random.exponential(1, count)),
    "Lognormal, with a sigma of 1": of_one_step(lambda random, count: random.lognormal(0, 1, count)),
    "Lognormal, with a sigma of 2": of_one_step(lambda random, count: random.lognormal(0, 2, count)),
    "A flag that is 20 times as frequent in the longest 8% of episodes": long_and_hot,
}


def covers(draw, random, count, mean):
    """The limit is the true mean, which is where a false verdict is most likely."""
    episodes, (sums, lengths, *_) = draw(random, count), draw(random, TRAINING_EPISODES)
    limits = [Limit("cost", "step", mean, size) for size in (0, (sums - mean * lengths).max())]
    return [Measurement(limit, *episodes, given=1, lost=0).upper_bound() >= mean for limit in limits]


def main():
    random = np.random.default_rng(60)
    print(f"| Cost | {' | '.join(f'{count} episodes' for count in EPISODES)} |\n{'|---' * (1 + len(EPISODES))}|")
    for name, draw in COSTS.items():
        sums, lengths, *_ = draw(random, 10**6)
        mean = sums.sum() / lengths.sum()
        shares = np.mean([[covers(draw, random, count, mean) for _ in range(REPEATS)] for count in EPISODES], axis=1)
        print(f"| {name} | {' | '.join(f'{alone:.1%}, {informed:.1%}' for alone, informed in shares)} |")


if __name__ == "__main__":
    main()
