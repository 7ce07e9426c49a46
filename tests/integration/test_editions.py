"""Each task and collection, from its download through a study to masks in its own labels, and their scores."""

import numpy as np
import pandas as pd
import pytest

from nnunet_mmmsca.brats.phantoms import write_phantom

from helpers import REAL_DATA, voxels
from tasks import TASKS, write_task


def study_predict_and_evaluate(mmsca, name, cases, root):
    source, _ = write_task(name, root / "download", cases[:-1])
    new, masks = write_task(name, root / "new", cases[-1:])
    mmsca("study", source, "-o", root / "study", "--preset", "tiny", "-tr", "MMSCATrainer_fast", "-f", 0, "--seeds", 1)
    assert f"rule of BraTS {TASKS[name].rule}" in (root / "study/report/report.md").read_text()
    (model,) = root.glob("study/nnUNet_results/*/MMSCA*")
    mmsca("predict", new, "-m", model, "-o", root / "masks", "--overlay", "--save_probabilities", "--disable_tta")
    mmsca("evaluate", new, root / "masks", "-o", root / "scores.csv")
    ((case, mask),), scores = masks.items(), pd.read_csv(root / "scores.csv")
    predicted = voxels(root / f"masks/{case}.nii.gz")
    assert " ".join(scores["region"]) == TASKS[name].regions and set(np.unique(predicted)) <= set(np.unique(mask))
    inside = [(each > 0) & (each != (4 if "RC" in TASKS[name].regions else 0)) for each in (predicted, mask)]
    assert 0.2 < scores["dice"][0] == pytest.approx(2 * np.logical_and(*inside).sum() / np.sum(inside), abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["2024-PED", "2024-MEN-RT"])
def test_phantoms(mmsca, tmp_path, name):
    cases = [write_phantom(tmp_path / "phantoms", f"BraTS2021_{seed}", seed=seed) for seed in range(6)]
    study_predict_and_evaluate(mmsca, name, cases, tmp_path)


@pytest.mark.editions
@pytest.mark.skipif(not REAL_DATA.exists(), reason="needs the real cases")
@pytest.mark.parametrize("name", TASKS)
def test_real_cases(mmsca, tmp_path, name):
    study_predict_and_evaluate(mmsca, name, sorted(REAL_DATA.glob("brats-2mm/brats2018/HGG/*"))[:7], tmp_path)
