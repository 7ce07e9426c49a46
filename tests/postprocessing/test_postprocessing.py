import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnunet_mmmsca import Segmenter
from nnunet_mmmsca.brats.labels import Mask
from nnunet_mmmsca.brats.phantoms import write_phantom
from nnunet_mmmsca.brats.schemes import LabelScheme
from nnunet_mmmsca.postprocessing.learning import save_component_probabilities
from nnunet_mmmsca.postprocessing.thresholds import THRESHOLDS_KEY, Thresholds

from helpers import edit
from results_folders import save, write_model


def tumour(*, speck=0, enhancing=0):
    """A block of oedema around necrosis, with so many enhancing voxels, and so many of a separate piece."""
    labels = np.zeros((12, 12, 16), np.uint8)
    labels[1:11, 1:11, 1:8] = 1
    labels[3:9, 3:9, 3:6] = 2
    labels[3:9, 3:9, 3].flat[:enhancing] = 3
    labels[:, :, 14].flat[:speck] = 1
    return labels


def test_thresholds_are_volumes_and_the_largest_component_stays():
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


def stored(model):
    return Thresholds(**json.loads((model / "plans.json").read_text())[THRESHOLDS_KEY])


def cases(count, prefix="BraTS2021_{:05d}"):
    return [prefix.format(number) for number in range(count)]


NOISY, TWO_FOLDS = tumour(speck=60, enhancing=30), {0: cases(20)[:10], 1: cases(20)[10:]}


@pytest.mark.parametrize("folds", [TWO_FOLDS, {0: cases(20)}], ids=["two folds", "one fold"])
def test_the_mildest_thresholds_that_clean_the_predictions_are_stored(mmsca, tmp_path, folds):
    model = write_model(tmp_path, "nnUNetTrainer", NOISY, reference=tumour(), folds=folds)
    assert ("other folds" in mmsca("postprocess", model)) == (len(folds) > 1)
    assert stored(model) == Thresholds(100, 50)


def test_nothing_is_learnt_from_few_patients_or_from_a_gain_in_one_fold_alone(mmsca, tmp_path):
    few = write_model(tmp_path, "Few", NOISY, reference=tumour(), folds={0: cases(2)})
    write_model(tmp_path, "Lucky", NOISY, reference=tumour(), folds={0: TWO_FOLDS[0]})
    lucky = write_model(tmp_path, "Lucky", tumour(), reference=tumour(), folds={1: TWO_FOLDS[1]})
    output = mmsca("postprocess", few, lucky)
    assert "2 patients are too few" in output and "20 patients show no gain" in output
    assert stored(few) == stored(lucky) == Thresholds()


def test_nothing_that_counts_as_a_metastasis_is_learnt_away(mmsca, tmp_path):
    folds = {0: cases(20, "BraTS-MET-{:05d}-000")}
    mmsca("postprocess", model := write_model(tmp_path, "nnUNetTrainer", NOISY, reference=tumour(), folds=folds))
    assert stored(model) == Thresholds()


def two_foci():
    """The second, of 384 mm³, is too large to go for its size."""
    labels = tumour(enhancing=30)
    labels[:, :8, 12:] = 1
    return labels


@pytest.mark.parametrize(("probability", "threshold"), [(0.65, 0.7), (0.85, 0)])
def test_a_large_component_goes_only_if_the_model_is_unsure_of_it(mmsca, tmp_path, probability, threshold):
    model = write_model(tmp_path, "nnUNetTrainer", two_foci(), reference=tumour(enhancing=30), folds=TWO_FOLDS)
    outputs = np.float32([two_foci() >= value for value in (1, 2, 3)])
    outputs[0, :, :8, 12:] = probability
    scheme = LabelScheme.of_predictions(json.loads((model / "dataset.json").read_text()))
    for file in model.glob("*/validation/*.nii.gz"):
        np.savez(
            whole := file.with_name(file.name.replace(".nii.gz", ".npz")), probabilities=outputs.transpose(0, 3, 2, 1)
        )
        if file.parts[-3] == "fold_0":  # As a study leaves them.
            save_component_probabilities(Mask(file, scheme))
            whole.unlink()
    mmsca("postprocess", model)
    assert stored(model) == Thresholds(probability=threshold)
    cleaned = stored(model).apply(two_foci(), voxel_mm3=1, tumour=outputs[0])
    assert np.array_equal(cleaned, tumour(enhancing=30) if threshold else two_foci())


def test_a_stored_model_is_held_to_the_limits_of_the_tumour_at_hand(model, case):
    edit(
        model / "plans.json",
        lambda plans: plans.update({THRESHOLDS_KEY: {"component_mm3": 5000, "enhancing_mm3": 1000}}),
    )
    segmenter = Segmenter(model, mirror=False)
    assert segmenter.segment(case).thresholds == Thresholds(250, 250)
    unnamed = shutil.copytree(case, case.with_name("P1"))
    for file in unnamed.iterdir():
        file.rename(file.with_name(file.name.replace(case.name, "P1")))
    assert segmenter.segment(unnamed, edition="2023-MET").thresholds == Thresholds(2, 2)
    metastasis = write_phantom(case.parent, "BraTS-MET-00001-000", seed=1)
    assert segmenter.segment(metastasis).thresholds == Thresholds(2, 2)
    edit(model / "dataset.json", lambda dataset: dataset.update(description="BraTS 2023-MET"))
    assert Segmenter(model).thresholds == Thresholds(2, 2)


def test_prediction_judges_a_component_by_the_probability_of_the_whole_tumour(model, case):
    result = Segmenter(model, mirror=False).segment(case)
    (own,) = result.logits
    logits = torch.full_like(own.mean, -9)
    logits[0, 8:16, 8:16, 8:16], logits[0, 2:4, 2:4, 2:4], logits[0, 2:4, 18:20, 2:4] = 9, 9, 0.5
    result = replace(result, logits=[replace(own, mean=logits)])
    sizes = [np.count_nonzero(replace(result, thresholds=Thresholds(probability=p)).tissues) for p in (0, 0.8)]
    assert sizes == [8**3 + 2 * 2**3, 8**3 + 2**3]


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
