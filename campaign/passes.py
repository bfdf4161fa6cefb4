"""The chance that, of k rollouts of a task, at least one gets the full reward (pass@k), or all do (pass^k)."""

from collections.abc import Sequence
from math import comb, sqrt
from statistics import fmean

from pydantic import BaseModel

from trees.records import FULL_REWARD

MOST_K = 32
Z = 1.96  # for an interval of 95%


class PassRate(BaseModel):
    k: int
    rate: float
    low: float
    high: float


def pass_rates(rewards: Sequence[Sequence[float]]) -> list[PassRate]:
    """From each task's rewards, for k = 1, 2, 4 and so on, up to the number of samples."""
    counts = [(len(own), sum(reward < FULL_REWARD for reward in own)) for own in rewards]
    most = max((samples for samples, _ in counts), default=0)
    return [_pass_rate(counts, k) for k in sorted({min(most, 1 << power) for power in range(11)} - {0})]


def all_pass_rates(rewards: Sequence[Sequence[float]]) -> list[tuple[float, int]]:
    """pass^k for k = 1, 2, 3 and so on: the mean of C(c, k) / C(n, k), and over how many tasks with k rollouts."""
    counts, rates = [(len(own), sum(reward >= FULL_REWARD for reward in own)) for own in rewards], []
    for k in range(1, min(MOST_K, max(samples for samples, _ in counts)) + 1):
        chances = [comb(passed, k) / comb(samples, k) for samples, passed in counts if samples >= k]
        rates.append((fmean(chances), len(chances)))
    return rates


def _pass_rate(counts: Sequence[tuple[int, int]], k: int) -> PassRate:
    """The unbiased estimate, over tasks with k graded rollouts. The interval is Wilson's, with a task as one trial."""
    chances = [1 - comb(failed, k) / comb(samples, k) for samples, failed in counts if samples >= k]
    rate, n = fmean(chances), len(chances)
    centre = (rate + Z**2 / (2 * n)) / (1 + Z**2 / n)
    half = Z * sqrt(rate * (1 - rate) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return PassRate(k=k, rate=rate, low=max(0.0, centre - half), high=min(1.0, centre + half))
