import numpy as np
import pandas as pd
import pytest

from nnunet_mmmsca.evaluation import paired
from nnunet_mmmsca.evaluation.paired import Difference, holm, paired_difference, wilcoxon


def difference(values, **options):
    return paired_difference(pd.Series(values), pd.Series(range(len(values))), **options)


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


@pytest.mark.parametrize(("shift", "verdict"), [(0.02, "better"), (-0.02, "worse")])
def test_a_planted_shift_is_found(shift, verdict):
    found = difference(np.random.default_rng(0).normal(shift, 0.03, 66))
    assert found.verdict == verdict and found.low < shift < found.high


@pytest.mark.parametrize(("patients", "others"), [(12, 1), (66, 1), (66, 3)])
def test_equal_models_get_a_false_verdict_about_one_time_in_twenty(monkeypatch, patients, others):
    """Scores are skewed towards 1, as Dice is. With several models, any false verdict counts."""
    monkeypatch.setattr(paired, "RESAMPLES", 1000)
    random, false = np.random.default_rng(1), []
    for _ in range(500):
        baseline, *models = random.beta(6, 1.2, (1 + others, patients))
        verdicts = {difference(model - baseline, comparisons=others).verdict for model in models}
        false.append(bool(verdicts & {"better", "worse"}))
    assert 0.025 <= np.mean(false) <= 0.075


def test_a_patients_second_scan_is_no_new_evidence():
    once = pd.Series(np.random.default_rng(0).normal(0.02, 0.05, 40)), pd.Series(range(40))
    twice = [pd.concat([each] * 2, ignore_index=True) for each in once]
    assert vars(paired_difference(*twice)) == pytest.approx(vars(paired_difference(*once)))
    assert wilcoxon(*twice) == wilcoxon(*once) < 0.5


def test_five_patients_are_too_few_for_a_verdict():
    assert [difference([0.1] * count).verdict for count in (5, 6)] == ["undecided", "better"]


def test_holm():
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
