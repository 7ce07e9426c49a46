import json

import nibabel
import numpy as np
import pandas as pd
import pytest
from nnunetv2.imageio.nibabel_reader_writer import NibabelIOWithReorient
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO

from nnunet_mmmsca.scoring import pairs
from nnunet_mmmsca.scoring.pairs import score_pair

from helpers import REAL_DATA
from results_folders import REGION_LABELS, mask, save

OLD, NEW = "BraTS2021_00001", "BraTS-GLI-00001-000"
TO_OLD, TO_NEW = np.array([0, 2, 1, 4], np.uint8), np.array([0, 2, 1, 3], np.uint8)
DATASET = {"labels": REGION_LABELS, "regions_class_order": [1, 2, 3]}
LPS = np.diag([-1.0, -2.0, 3.0, 1.0])


@pytest.fixture
def evaluate(mmsca, tmp_path):
    def call(*flags, reference="reference", prediction="prediction", fails=False):
        file = tmp_path / "out" / "scores.csv"
        output = mmsca("evaluate", tmp_path / reference, tmp_path / prediction, "-o", file, *flags, fails=fails)
        if fails:
            assert not file.exists()
            return output
        return pd.read_csv(file)

    return call


@pytest.mark.skipif(not REAL_DATA.exists(), reason="needs real BraTS masks")
def test_every_value_of_the_official_scorer_is_matched(evaluate):
    folder = REAL_DATA / "scoring"
    expected = pd.read_csv(folder / "expected.csv").set_index(["case", "region"])
    ours = evaluate(reference=folder / "reference", prediction=folder / "prediction").set_index(["case", "region"])
    np.testing.assert_allclose(ours.loc[expected.index, expected.columns], expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("folder", "described"),
    [("prediction", "prediction"), ("data/labelsTr", "data"), ("model/fold_0/validation", "model")],
)
def test_nnunets_labels_are_read_from_its_dataset_json(evaluate, tmp_path, folder, described):
    save(tmp_path / "reference" / NEW / f"{NEW}-seg.nii.gz", TO_NEW[mask()].astype(np.float32))
    save(tmp_path / folder / f"{NEW}.nii.gz", mask())
    (tmp_path / described / "dataset.json").write_text(json.dumps(DATASET))
    scores = evaluate(prediction=folder).set_index("region")
    assert (scores["dice"] == 1).all()
    assert scores["predicted_voxels"].to_dict() == {"WT": 70, "TC": 30, "ET": 20, "NCR": 10, "ED": 40}


@pytest.mark.parametrize(
    ("case", "labels"), [(NEW, mask()), (OLD, mask()), (OLD, mask(enhancing=0)), (NEW, TO_OLD[mask()])]
)
def test_a_scheme_that_cannot_be_told_is_refused_with_the_flag(evaluate, tmp_path, case, labels):
    save(tmp_path / "reference" / f"{case}_seg.nii.gz", mask(enhancing=0))
    save(tmp_path / "prediction" / f"{case}.nii.gz", labels)
    assert "--prediction-labels" in evaluate(fails=True)


def test_the_flags_settle_the_scheme(evaluate, tmp_path):
    save(tmp_path / "reference" / f"{NEW}.nii.gz", TO_NEW[mask()])
    save(tmp_path / "prediction" / f"{NEW}.nii.gz", mask())
    assert "--reference-labels" in evaluate(fails=True)
    assert "not 'typo'" in evaluate("--reference-labels", "typo", fails=True)
    for scheme, necrosis in (("nnunet", 1), ("2023", 0)):
        scores = evaluate("--reference-labels", "2023", "--prediction-labels", scheme).set_index("region")
        assert scores["dice"]["NCR"] == necrosis


def test_one_mask_with_label_4_speaks_for_a_low_grade_case_beside_it(evaluate, tmp_path):
    for case, labels in (("BraTS2021_00000", mask(enhancing=0)), (OLD, mask())):
        save(tmp_path / "reference" / f"{case}_seg.nii.gz", TO_OLD[labels])
        save(tmp_path / "prediction" / f"{case}.nii", TO_OLD[labels])
    assert (evaluate()["dice"] == 1).all()


@pytest.mark.parametrize("axes", ["RAS", "LSP", "ALI"])
def test_orientations_are_compared_in_world_space(evaluate, tmp_path, axes):
    save(tmp_path / "reference" / f"{OLD}_seg.nii.gz", TO_OLD[mask()], LPS)
    save(file := tmp_path / "prediction" / f"{OLD}.nii.gz", TO_OLD[mask(oedema=15)], LPS)
    expected = evaluate()
    turn = nibabel.orientations.ornt_transform(*map(nibabel.orientations.axcodes2ornt, ("LPS", axes)))
    nibabel.save(nibabel.load(file).as_reoriented(turn), file)
    pd.testing.assert_frame_equal(evaluate(), expected)


def test_missing_predictions_and_mismatched_grids_are_named(evaluate, tmp_path):
    cases = [f"BraTS2021_0000{number}" for number in range(4)]
    for case in cases:
        save(tmp_path / "reference" / f"{case}_seg.nii.gz", TO_OLD[mask()])
    save(tmp_path / "prediction" / f"{cases[0]}.nii.gz", TO_OLD[mask()])
    save(tmp_path / "prediction" / f"{cases[1]}.nii.gz", TO_OLD[mask()][:, 1:])
    save(tmp_path / "prediction" / f"{cases[2]}.nii.gz", TO_OLD[mask()], np.diag([1, 1, 2, 1]))
    assert f"no prediction for {cases[3]}" in evaluate(fails=True)
    message = evaluate("--chill", fails=True)
    assert f"{cases[1]}.nii.gz has shape" in message and f"{cases[2]}.nii.gz is shifted" in message
    assert set(evaluate(prediction=f"prediction/{cases[0]}.nii.gz")["case"]) == {cases[0]}


def test_a_rerun_scores_only_what_changed(evaluate, tmp_path, monkeypatch):
    for case in ("BraTS2021_00000", OLD):
        save(tmp_path / "reference" / f"{case}_seg.nii.gz", TO_OLD[mask(necrosis=int(case[-1]) + 1)])
        save(tmp_path / "prediction" / f"{case}.nii.gz", TO_OLD[mask()])
    first, scored = evaluate(), []
    monkeypatch.setattr(pairs, "score_pair", lambda pair: scored.append(pair.case) or score_pair(pair))
    pd.testing.assert_frame_equal(evaluate(), first)
    save(tmp_path / "prediction" / f"{OLD}.nii.gz", TO_OLD[mask(necrosis=2)])
    assert (evaluate().query("case == @OLD")["dice"] == 1).all()
    assert scored == [OLD]


def test_metastases_are_scored_with_their_own_lesion_rule(evaluate, tmp_path):
    for case in (NEW, "BraTS-MET-00001-000"):
        save(tmp_path / "reference" / f"{case}-seg.nii.gz", TO_NEW[mask()])
    assert evaluate(prediction="reference").query("region == 'ET'")["lesions_found"].tolist() == [0, 1]


@pytest.mark.parametrize("reader", [SimpleITKIO, NibabelIOWithReorient])
@pytest.mark.parametrize("regions", [True, False], ids=["regions", "classes"])
def test_probabilities_are_read_as_nnunets_reader_held_them(evaluate, tmp_path, reader, regions):
    save(tmp_path / "reference" / f"{OLD}_seg.nii.gz", TO_OLD[mask()], LPS)
    save(file := tmp_path / "prediction" / f"{OLD}.nii.gz", mask(), LPS)
    held = reader().read_seg(str(file))[0][0]
    if regions:
        dataset, outputs = DATASET, [np.where(held >= value, 0.9, 0.1) for value in (1, 2, 3)]
        of_truth = np.array([0.9**3, 0.9**3, 0.9**2, 0.9])[mask()]
    else:
        dataset = {"labels": {"background": 0, "edema": 1, "necrosis": 2, "enhancing": 3}}
        outputs, of_truth = [np.where(held == value, 0.7, 0.1) for value in range(4)], 0.7
    np.savez(file.with_name(f"{OLD}.npz"), probabilities=np.float32(outputs))
    (file.parent / "dataset.json").write_text(json.dumps(dataset))
    (file.parent / "plans.json").write_text(json.dumps({"image_reader_writer": reader.__name__}))
    assert evaluate()["cross_entropy"][0] == pytest.approx(-np.log(of_truth).mean())
    curves = pd.read_csv(tmp_path / "out" / "scores_precision_recall.csv").query("threshold == 0.5")
    assert (curves[["precision", "recall"]] == 1).all(axis=None) and len(curves) == 5
