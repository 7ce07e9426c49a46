"""Known answers, and agreement with the libraries that the official scorer calls."""

import numpy as np
import pytest
import surface_distance
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from sklearn import metrics

from nnunet_mmmsca.brats.scoring_rules import GLIOMA_2023, ScoringRule
from nnunet_mmmsca.scoring.lesions import dilate
from nnunet_mmmsca.scoring.metrics import precision_recall, score_case
from nnunet_mmmsca.scoring.surfaces import surface_scores

MM = (1.0, 1.0, 1.0)
seeds = st.integers(0, 10_000)


def cubes(*corners, size=4):
    mask = np.zeros((40, 12, 12), bool)
    for x in corners:
        mask[x : x + size, :size, :size] = True
    return mask


def blobs(seed, shape=(14, 11, 9)):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(shape), 1)
    return noise > np.quantile(noise, 0.85)


def whole_tumour(reference, prediction, spacing=MM):
    return score_case(reference.view(np.uint8), prediction.view(np.uint8), spacing=spacing).rows[0]


def lesion_scores(reference, prediction, spacing, **settings):
    rule = ScoringRule(name="", **settings)
    row = score_case(reference.view(np.uint8), prediction.view(np.uint8), spacing=spacing, rule=rule).rows[0]
    return {key: row[key] for key in ("lesion_dice", "lesion_hd95", "lesions_found", "lesions_missed", "lesions_false")}


@pytest.mark.parametrize(
    ("reference", "prediction", "score", "distance", "lesions"),
    [
        ((), (), 1, 0, (0, 0, 0)),
        ((0,), (), 0, 374, (0, 1, 0)),
        ((), (0,), 0, 374, (0, 0, 1)),
        ((0,), (0,), 1, 0, (1, 0, 0)),
    ],
    ids=["both empty", "missed", "false", "perfect"],
)
def test_empty_masks_score_as_in_brats(reference, prediction, score, distance, lesions):
    row = whole_tumour(cubes(*reference), cubes(*prediction))
    assert {row[key] for key in ("dice", "iou", "precision", "sensitivity", "surface_dice", "lesion_dice")} == {score}
    assert row["hd95"] == row["lesion_hd95"] == distance
    assert (row["lesions_found"], row["lesions_missed"], row["lesions_false"]) == lesions


def test_a_cube_shifted_across_thick_slices():
    row = whole_tumour(cubes(0), cubes(1), spacing=(3.0, 0.5, 0.5))
    expected = {"dice": 0.75, "iou": 0.6, "precision": 0.75, "sensitivity": 0.75, "hd95": 3.0, "reference_ml": 0.048}
    expected |= {"specificity": 1 - 16 / (5760 - 64), "accuracy": 1 - 32 / 5760}
    expected |= {"mean_iou": ((5760 - 80) / (5760 - 48) + 0.6 + 1 + 1) / 4}
    assert {key: row[key] for key in expected} == pytest.approx(expected)


def test_one_lesion_found_one_missed_and_one_false():
    scores = lesion_scores(cubes(0, 15), cubes(1, 30), MM)
    assert list(scores.values()) == pytest.approx([0.75 / 3, (1 + 2 * 374) / 3, 1, 1, 1])


@pytest.mark.parametrize(("gap", "dilations", "lesions"), [(6, 3, 1), (7, 3, 2), (2, 1, 1), (3, 1, 2)])
def test_components_that_touch_after_dilation_are_one_lesion(gap, dilations, lesions):
    reference = cubes(0, 4 + gap)
    assert lesion_scores(reference, reference, MM, dilations=dilations)["lesions_found"] == lesions


@pytest.mark.parametrize(("thickness", "lesions"), [(50 / 8, 1), (51 / 8, 2)])
def test_a_lesion_of_at_most_50_cubic_mm_is_left_out_with_its_match(thickness, lesions):
    reference = cubes(0) | cubes(20, size=2)
    scores = lesion_scores(reference, cubes(0, 20), (thickness, 1.0, 1.0))
    assert (scores["lesions_found"], scores["lesions_false"]) == (lesions, 0)
    assert (scores["lesion_dice"] == 1) == (lesions == 1)


def test_a_component_near_a_lesion_is_matched_without_overlap():
    scores = lesion_scores(cubes(0), cubes(6), MM)
    assert list(scores.values()) == [0, 6, 1, 0, 0]


@given(seeds, st.integers(1, 3))
def test_dilation_is_scipys(seed, times):
    mask = np.random.default_rng(seed).random((14, 11, 9)) < 0.003
    assert np.array_equal(
        dilate(mask, times), ndimage.binary_dilation(mask, ndimage.generate_binary_structure(3, 2), times)
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@given(seeds, st.tuples(*[st.sampled_from([0.5, 0.9, 1.0, 3.0])] * 3))
def test_surface_scores_are_deepminds(seed, spacing):
    reference, prediction = blobs(seed), np.asfortranarray(blobs(seed + 1))
    theirs = surface_distance.compute_surface_distances(reference, prediction, spacing)
    ours = surface_scores(reference, prediction, spacing, GLIOMA_2023)
    assert ours.hd95 == pytest.approx(surface_distance.compute_robust_hausdorff(theirs, 95))
    assert ours.surface_dice == pytest.approx(surface_distance.compute_surface_dice_at_tolerance(theirs, 1.0))


def test_the_papers_measures_are_scikit_learns():
    random = np.random.default_rng(0)
    reference = random.integers(4, size=(8, 9, 10), dtype=np.uint8)
    probabilities = np.moveaxis(random.dirichlet([1] * 4, reference.shape), -1, 0)
    prediction = probabilities.argmax(0).astype(np.uint8)
    scores = score_case(reference, prediction, spacing=MM, probabilities=probabilities)
    true, row = reference.ravel(), scores.rows[0]
    assert row["cross_entropy"] == pytest.approx(metrics.log_loss(true, probabilities.reshape(4, -1).T))
    assert row["mean_iou"] == pytest.approx(metrics.jaccard_score(true, prediction.ravel(), average="macro"))
    point = precision_recall([scores.histograms["TC"]] * 2).set_index("threshold").loc[0.4]
    core = true >= 2, probabilities[2:].sum(0).ravel() >= 0.4
    assert list(point) == pytest.approx([metrics.precision_score(*core), metrics.recall_score(*core)])
