from array import array

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from labq.model.series import Series
from results.figures.curves import mean_curve, smoothed, thinned, within


def curve_of(*seeds, spread="std"):
    series = [Series(array("d", steps), array("d", values)) for steps, values in seeds]
    return mean_curve(lambda: series, len(series), spread)


@pytest.mark.parametrize("spread", ["std", "sem", "ci"])
def test_means_and_bands_agree_with_pandas_where_seeds_have_their_own_steps(spread):
    dice = np.random.default_rng(0)
    for _ in range(15):
        sizes = dice.integers(1, 30, dice.integers(2, 6))
        seeds = [(np.sort(dice.choice(60, size, replace=False)), dice.normal(1e6, 1, size)) for size in sizes]
        frame = pd.concat([pd.Series(values, steps) for steps, values in seeds], axis=1).sort_index()
        frame, curve = frame.interpolate("index", limit_area="inside"), curve_of(*seeds, spread=spread)
        n, sem = frame.count(axis=1), frame.sem(axis=1)
        bands = {"std": frame.std(axis=1), "sem": sem, "ci": sem * stats.t.ppf(0.975, n - 1)}
        assert (list(curve.x), list(curve.n)) == (list(frame.index), list(n))
        np.testing.assert_allclose(curve.mean, frame.mean(axis=1), rtol=1e-13)
        np.testing.assert_allclose(curve.spread, bands[spread], rtol=1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_seed_that_is_not_finite_leaves_a_gap_just_there(bad):
    curve = curve_of(([0, 2, 4], [1, bad, 3]), (range(5), [3] * 5))
    np.testing.assert_array_equal(curve.mean, [2, np.nan, np.nan, np.nan, 3])


@pytest.mark.parametrize("shift", [0, 0.5])
def test_thinning_keeps_spikes_gaps_and_the_step_where_a_seed_leaves(shift):
    steps, values = np.arange(150_000), np.random.default_rng(0).random((2, 150_000))
    values[1, [777, 50_001, 60_003]] = 1e3, -1e3, np.nan
    curve = thinned(curve_of((steps, values[0]), (steps[:123_457] + shift, values[1, :123_457])))
    assert len(curve.x) < 2000
    assert np.nanmax(curve.mean) > 499
    assert np.nanmin(curve.mean) < -499
    assert curve.is_undefined.any()
    assert (curve.x[curve.n == 2][-1], curve.x[-1]) == (123_456 + shift, 149_999)


@pytest.mark.parametrize("window", [2, 5, 40])
def test_smoothing_is_a_centred_moving_average(window):
    values = np.random.default_rng(0).random(20)
    expected = pd.Series(values).rolling(window, center=True, min_periods=1).mean()
    np.testing.assert_allclose(smoothed(values, window), expected)


def test_smoothing_neither_hides_nor_spreads_a_wild_value():
    values = smoothed(np.array([1e30, 1, 1, 1, np.nan, 1, 1]), 3)
    np.testing.assert_array_equal(values[2:], [1, 1, np.nan, 1, 1])


def test_limits_keep_a_point_beyond_each_edge():
    assert list(within(curve_of((range(10), range(10))), 2.5, 5).x) == [2, 3, 4, 5]
