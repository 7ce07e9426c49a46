"""What the release of format 1 stored is continued, reported on and predicted from by today's code."""

import io
import json
import os
import shutil
import signal
import subprocess
import tarfile
import time

import numpy as np
import pandas as pd
import pytest
import torch

from nnunet_mmmsca.brats.phantoms import write_phantom, write_phantoms

from helpers import DATASET, ROOT, run, snapshot, start, voxels

RELEASE = "167a61d"
MODEL = f"nnUNet_results/{DATASET}/MMSCATrainer__nnUNetPlans__3d_fullres_tiny_1epochs_labels0.5_seed1"
CASE = "BraTS2021_00100"

pytestmark = pytest.mark.slow


def study_command(root, output, *flags):
    settings = ("--splits", root / "splits.json", "--preset", "tiny", "--epochs", 1, "--label-fraction", 0.5)
    return "study", root / "scans", "-o", output, *settings, "--seeds", 1, "-device", "cpu", *flags


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A folder with the release's `source`, and the `study` that it made."""
    archive = subprocess.run(["git", "archive", RELEASE, "nnunet_mmmsca"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {RELEASE} in the git history")
    root = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(root / "source", filter="data")
    write_phantoms(root / "scans", count=6)
    write_phantom(root / "new", CASE, seed=100)
    names = sorted(path.name for path in (root / "scans").iterdir())
    splits = [{"train": names[2:], "val": names[:2]}, {"train": names[:4], "val": names[4:]}]
    (root / "splits.json").write_text(json.dumps(splits))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)  # A worker would import the package from the current folder.
        run("mmsca", *study_command(root, root / "study", "-f", 0), PYTHONPATH=str(root / "source"))
        assert "_label_fraction" in json.loads((root / "study" / MODEL / "fold_0/debug.json").read_text())
        yield root


def test_a_study_is_reported_again_without_training(mmsca, released, tmp_path):
    study = shutil.copytree(released / "study", tmp_path / "study")
    before, scores = list(map(snapshot, study.glob("nnUNet_results/*/*/fold_0"))), study / "report/cases.csv"
    expected = pd.read_csv(scores)
    assert "Runs: 2 finished." in mmsca("status", study)
    mmsca(*study_command(released, study, "-f", 0))
    assert len(before) == 2 and list(map(snapshot, study.glob("nnUNet_results/*/*/fold_0"))) == before
    pd.testing.assert_frame_equal(pd.read_csv(scores)[expected.columns], expected)
    assert "Few labels" in (study / "report/report.md").read_text()


def test_a_study_gains_a_fold_and_a_seed_gives_the_weights_that_it_gave_then(mmsca, released, tmp_path):
    study = shutil.copytree(released / "study", tmp_path / "study")
    shutil.rmtree(study / MODEL / "fold_0")
    mmsca(*study_command(released, study, "-f", 0, 1, "-tr", "MMSCATrainer"))  # Two runs share the cores, as then.
    then, now = (
        torch.load(each / MODEL / "fold_0/checkpoint_final.pth", weights_only=False)["network_weights"]
        for each in (released / "study", study)
    )
    torch.testing.assert_close(now, then, rtol=0, atol=0)
    assert set(pd.read_csv(study / "report/cases.csv")["fold"]) == {0, 1}


def test_a_model_gives_its_masks_again_and_those_are_still_scored(mmsca, released, tmp_path):
    arguments = ("predict", released / "new", "-m", released / "study" / MODEL, "--no-postprocessing", "-o")
    run("mmsca", *arguments, masks := tmp_path / "masks", PYTHONPATH=str(released / "source"))
    then = voxels(masks / f"{CASE}.nii.gz")
    assert "Cases: 1." in mmsca("evaluate", released / "new", masks, "-o", tmp_path / "scores.csv")
    mmsca(*arguments, masks)
    assert then.any() and np.array_equal(voxels(masks / f"{CASE}.nii.gz"), then)


def test_an_adaptation_that_was_killed_continues(mmsca, released, tmp_path):
    adapted = tmp_path / "adapted"
    arguments = ("adapt", released / "new", "-m", released / "study" / MODEL, "-o", adapted, "--epochs", 2)
    with start("mmsca", *arguments, PYTHONPATH=str(released / "source")) as process:
        while not list(tmp_path.glob("adapted.unfinished/nnUNet_results/*/*/fold_0/checkpoint_best.pth")):
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGKILL)
    mmsca(*arguments, "-device", "cpu")
    assert sum("Epoch 0" in log.read_text() for log in adapted.glob("fold_0/training_log*")) == 1
