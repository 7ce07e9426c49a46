import numpy as np
import pandas as pd
import pytest
from scipy import stats

from nnunet_mmmsca.scoring.statistics import Difference, format_difference, holm, paired_difference


def cases(count, folds=5):
    return pd.DataFrame({"patient": range(count), "fold": np.arange(count) % folds})


def simulate(random, patients, run_sd, *, folds=5, seeds=1, gain=0.0):
    """Two models. Patients differ in how each model suits them and from run to run, with long tails, as Dice does."""
    table = cases(patients, folds)
    ours, theirs = (
        pd.DataFrame(
            shift
            + 0.02 * random.standard_t(3, (patients, 1))
            + 0.02 * random.standard_t(3, (patients, seeds))
            + random.normal(0, run_sd, (folds, seeds))[table["fold"]]
        )
        for shift in (gain, 0)
    )
    return paired_difference(ours, theirs, table)


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (0.001, 0.02, "better"),
        (-0.02, -0.001, "worse"),
        (-0.004, 0.004, "equivalent"),
        (0.001, 0.004, "equivalent"),
        (-0.001, 0.02, "undecided"),
        (np.nan, np.nan, "undecided"),
    ],
)
def test_the_interval_alone_decides(low, high, verdict):
    assert Difference(0.0, low, high).verdict == verdict


@pytest.mark.parametrize(("folds", "seeds"), [(5, 1), (5, 3), (1, 2)])
@pytest.mark.parametrize(("patients", "run_sd"), [(66, 0), (66, 0.015), (1251, 0), (1251, 0.015)])
def test_equal_models_are_called_better_at_most_4_times_in_100(patients, run_sd, folds, seeds):
    """By symmetry, "worse" is the other model's "better"."""
    random = np.random.default_rng(1)
    verdicts = [simulate(random, patients, run_sd, folds=folds, seeds=seeds).verdict for _ in range(400)]
    assert np.isin(verdicts, ("better", "worse")).mean() / 2 <= 0.04


@pytest.mark.parametrize(("patients", "seeds", "least"), [(66, 1, 0.4), (66, 3, 0.8), (1251, 1, 0.6), (1251, 2, 0.85)])
def test_a_real_gain_of_3_points_is_found(patients, seeds, least):
    random = np.random.default_rng(2)
    assert (
        np.mean([simulate(random, patients, 0.015, seeds=seeds, gain=0.03).verdict == "better" for _ in range(200)])
        > least
    )


def test_with_one_seed_it_is_the_t_interval_on_the_fold_means():
    means = np.array([1.4, 3.4, -0.8, 1.5, 7.3]) / 100
    gain = pd.Series(np.tile(means, 13))
    found, expected = paired_difference(gain, 0 * gain, cases(65)), stats.ttest_1samp(means, 0)
    assert (found.low, found.high, found.p) == pytest.approx((*expected.confidence_interval(), expected.pvalue))
    assert found.verdict == "undecided" and found.seeds_to_settle == 2


def test_no_number_of_seeds_is_promised_where_the_patients_are_too_varied():
    gain = pd.Series(np.random.default_rng(0).normal(0, 0.1, 66))
    assert paired_difference(gain - gain.mean() + 0.01, 0 * gain, cases(66)).seeds_to_settle is None


def test_a_patients_second_scan_is_no_new_evidence():
    once = [pd.DataFrame(each) for each in np.random.default_rng(0).normal(0.8, 0.05, (2, 40, 2))] + [cases(40)]
    twice = [pd.concat([each] * 2, ignore_index=True) for each in once]
    assert vars(paired_difference(*twice)) == pytest.approx(vars(paired_difference(*once)))


@pytest.mark.parametrize(("count", "folds", "verdict"), [(5, 5, "undecided"), (6, 2, "better"), (500, 1, "undecided")])
def test_five_patients_or_one_run_are_too_few_for_a_verdict(count, folds, verdict):
    assert paired_difference(pd.Series([0.9] * count), pd.Series([0.6] * count), cases(count, folds)).verdict == verdict


def test_holm():
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


def test_a_printed_interval_ends_where_dice_does():
    assert format_difference(Difference(0.08, -1.3, 1.46)) == "+8.00 (−100.00 to +100.00)"
