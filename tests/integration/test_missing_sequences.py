"""`MMSCATrainer_robust`, from incomplete downloads to the table of subsets."""

import json
import shutil
import zipfile

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class

from nnunet_mmmsca import Segmenter
from nnunet_mmmsca.brats.phantoms import write_phantom, write_phantoms
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.training.engine.trainer import EngineTrainer
from nnunet_mmmsca.training.trainers import MMSCATrainer_robust, draw_subset

from downloads import SUFFIXES
from helpers import DATASET, rewrite, rows_of, run, voxels

CASE = "BraTS2021_00100"
CONFIGURATION = "3d_fullres_tiny_2epochs_seed0"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def robust_study(tmp_path_factory):
    """Two of its cases lack a sequence: one for training, and one of the three of fold 0's validation."""
    root = tmp_path_factory.mktemp("robust")
    write_phantoms(root / "in", count=15)
    next(root.glob("in/*_001/*_t1.nii.gz")).unlink()
    rewrite(next(root.glob("in/*_000/*_flair.nii.gz")), np.zeros_like)
    flags = ("--preset", "tiny", "--epochs", 2, "--seeds", 0, "-f", 0, "--allow-missing", "--subsets")
    run("mmsca", "study", root / "in", "-o", root / "out", "-tr", "MMSCATrainer", "MMSCATrainer_robust", *flags)
    return root / "out"


def model_of(study, trainer="MMSCATrainer_robust"):
    return study / "nnUNet_results" / DATASET / f"{trainer}__nnUNetPlans__{CONFIGURATION}"


@pytest.fixture
def case(tmp_path):
    return write_phantom(tmp_path / "in", CASE, seed=100)


def file_of(case, suffix):
    return case / f"{case.name}_{suffix}.nii.gz"


@pytest.fixture
def predict(mmsca, robust_study, tmp_path):
    def call(*arguments, to="out", trainers=("MMSCATrainer_robust",), fails=False):
        models = [model_of(robust_study, trainer) for trainer in trainers]
        flags = ("--disable_tta", "--no-postprocessing", "-device", "cpu")
        output = mmsca("predict", *arguments, "-m", *models, "-o", tmp_path / to, *flags, fails=fails)
        return output if fails else tmp_path / to

    return call


def test_the_report_has_15_subsets_of_which_the_robust_models_worst_is_the_better(robust_study):
    report = robust_study / "report"
    assert len(rows_of(report, "Dice by subset")) == 15
    scores = pd.read_csv(report / "subsets.csv")
    means = scores.groupby("model")["dice"].mean()
    assert [row[4] for row in rows_of(report, "Missing sequences")] == [f"{mean:.3f}" for mean in means]
    worst = scores.pivot_table("dice", "sequences", "model").min()  # On phantoms, the means differ by mere noise.
    assert worst["MMSCATrainer_robust"] > worst["MMSCATrainer"] + 0.1
    assert scores["case"].nunique() == 2 and "1 cases lack a sequence" in (report / "report.md").read_text()


def test_the_table_holds_what_predict_and_evaluate_give(mmsca, predict, robust_study, tmp_path):
    scores = pd.read_csv(robust_study / "report/subsets.csv")
    scores = scores.query("model == 'MMSCATrainer_robust' and sequences == 'T1ce T2'")[:3]
    case = robust_study.parent / "in" / scores["case"].iloc[0]
    out = predict("--t1ce", file_of(case, "t1ce"), "--t2", file_of(case, "t2"))
    mmsca("evaluate", case, out, "-o", tmp_path / "scores.csv")
    dice = pd.read_csv(tmp_path / "scores.csv").set_index("region")["dice"]
    assert list(dice[scores["region"]]) == pytest.approx(list(scores["dice"]), abs=1e-6) and dice["WT"] > 0.5


def test_subsets_of_a_fold_that_was_validated_again_are_not_reported(mmsca, robust_study, tmp_path):
    study = shutil.copytree(robust_study, tmp_path / "study")
    summary = model_of(study) / "fold_0/validation/summary.json"
    summary.write_text(summary.read_text() + "\n")
    mmsca("compare", model_of(study), "-o", study / "report")
    assert "Missing sequences" not in (study / "report/report.md").read_text()
    assert not (study / "report/subsets.csv").exists()


def test_no_file_and_a_blank_file_give_one_mask_which_records_what_was_absent(predict, case):
    whole = predict(case, to="whole")
    assert pd.read_csv(whole / "volumes.csv")[["absent", "unreliable"]].isna().all(axis=None)
    for suffix in ("t1", "t1ce"):
        rewrite(file_of(case, suffix), np.zeros_like)
    blank = predict(case, to="blank")
    for suffix in ("t1", "t1ce"):
        file_of(case, suffix).unlink()
    for _ in range(2):  # The second time, the table is made from the mask's header.
        table = pd.read_csv(predict(case, to="whole") / "volumes.csv")
        assert list(table.loc[0, ["absent", "unreliable"]]) == ["T1 T1ce", "ET"]
    assert np.array_equal(*(voxels(out / f"{CASE}.nii.gz") for out in (whole, blank)))
    assert voxels(blank / f"{CASE}.nii.gz").any()


def test_the_overlay_says_what_was_absent(predict, case):
    file_of(case, "t1ce").unlink()
    assert b"Absent: T1ce. Unreliable: ET" in (predict(case, "--overlay") / f"overlays/{CASE}.png").read_bytes()


def test_the_methods_and_the_model_card_say_what_is_particular(mmsca, robust_study, tmp_path):
    methods = (robust_study / "report/methods.tex").read_text()
    assert methods.count("Sequences were dropped") == 1 and methods.count("were nnU-Net's: rotation") == 2
    assert "changed these in the plans: the patch size" in methods
    mmsca("export", model := model_of(robust_study), "-o", file := tmp_path / "model.zip")
    card = zipfile.Path(file, f"{DATASET}/{model.name}/MODEL_CARD.md").read_text()
    assert "| Any one or more |" in card and "steps | 200 |" in card


def test_one_file_given_as_another_sequence_is_segmented_again(predict, case):
    for flag, absent in (("--t2", "T1 T1ce Flair"), ("--flair", "T1 T1ce T2")):
        assert pd.read_csv(predict(flag, file_of(case, "t2")) / "volumes.csv")["absent"][0] == absent


def test_other_models_refuse_an_incomplete_case_even_beside_a_robust_one(predict, robust_study, case):
    rewrite(file_of(case, "t2"), np.zeros_like)
    assert "is blank" in predict(case, trainers=["MMSCATrainer"], fails=True)
    file_of(case, "t2").unlink()
    message = predict(case, trainers=["MMSCATrainer_robust", "MMSCATrainer"], fails=True)
    assert f"missing {CASE}_t2" in message and "Only models of MMSCATrainer_robust" in message
    flair = nibabel.load(file_of(case, "flair"))
    assert Segmenter(model_of(robust_study), device="cpu", mirror=False).segment(flair=flair).absent == (
        "T1",
        "T1ce",
        "T2",
    )
    with pytest.raises(MMSCAError, match="also needs"):
        Segmenter(model_of(robust_study, "MMSCATrainer"), device="cpu")(flair=flair)


@pytest.mark.parametrize("name", [f"{CASE}_t1_post.nii.gz", f"{CASE}_reg_t1ce.nii.gz", "contrast.nii.gz"])
def test_a_sequence_under_an_unknown_name_is_not_taken_for_absent(predict, case, name):
    file_of(case, "t1ce").rename(case / name)
    assert name in predict(case, fails=True)


def test_cases_in_one_folder_may_each_lack_something(predict, case, tmp_path):
    for file in write_phantom(tmp_path / "other", "BraTS2021_00101", seed=101).iterdir():
        file.rename(case / file.name)
    (case / "BraTS2021_00101_t2.nii.gz").rename(case / "BraTS2021_00101_brainmask.nii.gz")
    file_of(case, "t1").unlink()
    assert list(pd.read_csv(predict(case) / "volumes.csv")["absent"]) == ["T1", "T2"]


def test_the_stock_predictor_takes_zeros_for_an_absent_sequence(predict, robust_study, case, tmp_path):
    rewrite(file_of(case, "flair"), np.zeros_like)
    (tmp_path / "stock").mkdir()
    for channel, suffix in enumerate(SUFFIXES):
        shutil.copy(file_of(case, suffix), tmp_path / f"stock/{CASE}_{channel:04d}.nii.gz")
    flags = ("-d", 1, "-c", CONFIGURATION, "-tr", "MMSCATrainer_robust", "-f", 0, "-device", "cpu", "--disable_tta")
    folders = ("-i", tmp_path / "stock", "-o", tmp_path / "masks", "-npp", 0, "-nps", 0)
    run("nnUNetv2_predict", *folders, *flags, root=robust_study)
    theirs = np.array([0, 2, 1, 4])[voxels(tmp_path / f"masks/{CASE}.nii.gz")]
    assert theirs.any() and np.array_equal(theirs, voxels(predict(case, "--tiles") / f"{CASE}.nii.gz"))


def test_conversion_keeps_incomplete_cases_only_when_asked_and_not_as_one_patient(convert, tmp_path):
    write_phantoms(tmp_path / "in", count=5)
    for file in sorted(tmp_path.glob("in/*/*_t1.nii.gz"))[:2]:
        file.unlink()
    assert "--allow-missing" in convert(tmp_path / "in", fails=True)
    dataset = convert(tmp_path / "in", "--allow-missing")
    described = json.loads((dataset / "dataset.json").read_text())
    assert list(described["mmsca_absent"].values()) == [["T1"]] * 2 and not described["mmsca_patients"]
    assert [voxels(file).any() for file in sorted(dataset.glob("imagesTr/*_0000.nii.gz"))] == [0, 0, 1, 1, 1]


def test_training_sees_zeros_for_what_a_case_lacks_whatever_augmentation_did(robust_study, monkeypatch):
    shown = []
    monkeypatch.setattr(EngineTrainer, "train_step", lambda _, batch: shown.append(batch["data"].flatten(2).any(2)))
    trainer = MMSCATrainer_robust.__new__(MMSCATrainer_robust)
    trainer.preprocessed_dataset_folder = str(next(robust_study.glob("nnUNet_preprocessed/*/nnUNetPlans_3d*/")))
    trainer.dataset_class = infer_dataset_class(trainer.preprocessed_dataset_folder)
    np.random.seed(0)
    for _ in range(300):
        trainer.train_step(
            {"data": torch.ones(2, 4, 2, 2, 2), "keys": ["BraTS2021_Phantom_001", "BraTS2021_Phantom_002"]}
        )
    incomplete, complete = ({tuple(each[sample].tolist()) for each in shown} for sample in (0, 1))
    assert len(complete) == 15 and incomplete == {subset for subset in complete if not subset[0]}


@given(st.lists(st.booleans(), min_size=1, max_size=6).filter(any), st.integers(0, 2**31))
def test_a_part_is_never_empty_and_leaves_something_out_if_it_can(present, seed):
    np.random.seed(seed)
    part = draw_subset(np.array(present))
    assert part.any() and (part <= present).all() and part.sum() < max(2, sum(present))
