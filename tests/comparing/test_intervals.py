import numpy as np
import pytest
from scipy import stats

from truestep.comparing.figures import Total
from truestep.comparing.intervals import Estimate, Sample, difference, difference_of_shares, share_of, t_quantile


def unweighted(values):
    return Sample(np.array(values, dtype=float), np.ones(len(values)))


@pytest.mark.parametrize("freedom", [1, 2, 7, 40, 1000, 10**6])
def test_the_quantile_is_scipys(freedom):
    assert t_quantile(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=1e-6)


@pytest.mark.parametrize("count", [2, 30])
def test_equal_weights_give_the_paired_t_test(count):
    first, second = np.random.default_rng(0).normal(size=(2, count))
    found = difference(unweighted(first), unweighted(second))
    assert found.interval == pytest.approx(stats.ttest_rel(first, second).confidence_interval(), rel=1e-6)


def test_a_mean_over_tokens_gets_the_error_of_a_ratio():
    """The formula is Cochran's, for a ratio of two totals."""
    rng = np.random.default_rng(0)
    tokens, (first, second) = rng.integers(1, 90, 25).astype(float), rng.normal(size=(2, 25))
    sums = (first - second) * tokens
    ratio = sums.sum() / tokens.sum()
    error = np.sqrt(((sums - ratio * tokens) ** 2).sum() / 24 / 25) / tokens.mean()
    found = difference(Sample(first, tokens), Sample(second, tokens))
    assert found.interval == pytest.approx(stats.t.interval(0.95, 24, ratio, error), rel=1e-6)


def test_a_share_gets_wilsons_interval():
    expected = stats.binomtest(7, 9).proportion_ci(method="wilson")
    assert share_of(np.array([1] * 7 + [0] * 2)).interval == pytest.approx(expected)


@pytest.mark.parametrize(("gains", "losses"), [(0.1, 0.1), (0.3, 0.05), (0.02, 0)])
def test_the_interval_of_two_shares_holds_the_truth(gains, losses):
    count, covered = 20, 0
    for gained in range(count + 1):
        for lost in range(count + 1 - gained):
            same = [0] * (count - gained - lost)
            first, second = unweighted([1] * gained + [0] * lost + same), unweighted([0] * gained + [1] * lost + same)
            low, high = difference_of_shares(first, second).interval
            chance = stats.multinomial.pmf([gained, lost, len(same)], count, [gains, losses, 1 - gains - losses])
            covered += chance * (low <= gains - losses <= high)
    assert covered >= 0.95


def test_three_rows_that_all_improve_prove_nothing():
    estimate = difference_of_shares(unweighted([1, 1, 1]), unweighted([0, 0, 0]))
    assert Total("exact_match", 3, (1, 0), estimate).verdict == "no clear difference"


@pytest.mark.parametrize(
    ("name", "interval", "verdict"),
    [
        ("loss", (-0.3, -0.1), "better"),
        ("loss", (0.1, 0.3), "worse"),
        ("loss", (-0.9, 0.01), "no clear difference"),
        ("loss", (-2e-7, -1e-7), "no clear difference"),
        ("loss", (np.nan, np.nan), "no clear difference"),
        ("loss", None, "too few rows to tell"),
        ("reward", (0.1, 0.3), "better"),
        ("margin", (0.1, 0.3), "higher"),
        ("reward_accuracy", (0.4, 0.9), "no clear difference"),
        ("reward_accuracy", (0.1, 0.4), "worse"),
    ],
)
def test_the_verdict_follows_the_interval(name, interval, verdict):
    assert Total(name, 9, (), Estimate(-0.2, interval)).verdict == verdict
