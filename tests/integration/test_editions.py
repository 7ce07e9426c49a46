"""Each task and collection, from its download through a study to masks in its own labels, and their scores."""

import numpy as np
import pandas as pd
import pytest

from nnunet_mmmsca.brats.phantoms import write_phantom
from nnunet_mmmsca.brats.scans import read_scan
from nnunet_mmmsca.brats.sources import read_source
from nnunet_mmmsca.inference.segmenter import Segmenter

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
    task, scans = TASKS[name], read_source(new)
    segmenter = Segmenter(model, mirror=False)
    (found,) = segmenter.find([scans]).cases
    tissues = segmenter.run(segmenter.prepare(read_scan(found), segmenter.edition_for(found))).tissues
    values = (
        [0, 1] if task.regions == "GTV" else [0, task.values[1], task.values[0], task.values[2], task.extra, task.extra]
    )
    assert tissues.any() and np.array_equal(np.array(values)[tissues], predicted)
    return scores["dice"][0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["2024-PED", "2024-MEN-RT"])
def test_phantoms(mmsca, tmp_path, name):
    cases = [write_phantom(tmp_path / "phantoms", f"BraTS2021_{seed}", seed=seed) for seed in range(6)]
    assert study_predict_and_evaluate(mmsca, name, cases, tmp_path) > 0.2


@pytest.mark.real_cases
@pytest.mark.skipif(not REAL_DATA.exists(), reason="needs the real cases")
@pytest.mark.parametrize("name", TASKS)
def test_real_cases(mmsca, tmp_path, name):
    study_predict_and_evaluate(mmsca, name, sorted(REAL_DATA.glob("brats-2mm/brats2018/HGG/*"))[:7], tmp_path)
