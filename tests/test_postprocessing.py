import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from results_folders import save, write_model

from nnunet_mmmsca.inference.postprocessing import PLANS_KEY, Thresholds


def tumour(*, speck=0, enhancing=0):
    """A block of oedema around necrosis, with so many enhancing voxels, and so many of a separate piece."""
    labels = np.zeros((12, 12, 16), np.uint8)
    labels[1:11, 1:11, 1:8] = 1
    labels[3:9, 3:9, 3:6] = 2
    labels[3:9, 3:9, 3].flat[:enhancing] = 3
    labels[:, :, 14].flat[:speck] = 1
    return labels


def test_thresholds_are_volumes_and_the_largest_piece_stays():
    noisy = tumour(speck=10, enhancing=10)
    assert np.array_equal(Thresholds(80, 80).apply(noisy, voxel_mm3=8), noisy)
    assert np.array_equal(Thresholds(81, 0).apply(noisy, voxel_mm3=8), tumour(enhancing=10))
    assert np.array_equal(Thresholds(0, 81).apply(noisy, voxel_mm3=8), tumour(speck=10))
    assert np.array_equal(Thresholds(1e9, 0).apply(noisy, voxel_mm3=8), tumour(enhancing=10))


@given(st.integers(0, 99), st.integers(0, 30), st.integers(0, 30))
def test_postprocessing_only_removes_and_a_second_time_changes_nothing(seed, component, enhancing):
    labels = np.random.default_rng(seed).choice(5, (8, 8, 8), p=[0.92, 0.02, 0.02, 0.02, 0.02]).astype(np.uint8)
    once = Thresholds(component, enhancing).apply(labels, voxel_mm3=1)
    assert np.array_equal(Thresholds(component, enhancing).apply(once, voxel_mm3=1), once)
    assert ((once == labels) | ((once == 0) & (labels != 4)) | ((once == 2) & (labels == 3))).all()


def test_the_mildest_thresholds_that_clean_the_predictions_are_stored(mmsca, tmp_path):
    model = write_model(tmp_path, "nnUNetTrainer", tumour(speck=60, enhancing=30), reference=tumour())
    assert "other folds" in mmsca("postprocess", model)
    assert json.loads((model / "plans.json").read_text())[PLANS_KEY] == {"component_mm3": 100, "enhancing_mm3": 50}


@pytest.mark.parametrize(("other_fold", "after"), [(tumour(enhancing=30), "1.000"), (tumour(), "0.833")])
def test_a_reports_gain_comes_only_from_the_other_folds(mmsca, tmp_path, other_fold, after):
    """A false enhancing region in one fold is relabelled only if the other fold teaches that."""
    for trainer in ("First", "Second"):
        write_model(tmp_path, trainer, tumour(enhancing=30), reference=tumour(), folds={0: ["a"]})
        model = write_model(tmp_path, trainer, other_fold, reference=tumour(), folds={1: ["b"]})
    before = (model / "plans.json").read_text()
    mmsca("compare", *sorted(model.parent.iterdir()), "-o", tmp_path / "report")
    lines = (tmp_path / "report/report.md").read_text().splitlines()
    assert [line.split(" | ")[3] for line in lines if line.startswith(("| Dice | First", "| Dice | Second"))] == [
        after
    ] * 2
    assert (model / "plans.json").read_text() == before


def test_nothing_is_learnt_from_other_references(mmsca, tmp_path):
    model = write_model(tmp_path, "nnUNetTrainer", tumour(), reference=tumour())
    save(next(tmp_path.rglob("gt_segmentations/*")), tumour(enhancing=5))
    assert "its ET has 5 voxels, not 0" in mmsca("postprocess", model, fails=True)
