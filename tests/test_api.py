"""The names at the top of the package, and the manual's examples of them."""

import re
import shutil
import subprocess
from importlib import metadata

import numpy as np
import pytest
import torch

import nnunet_mmmsca as mmsca

from downloads import SUFFIXES
from helpers import ROOT, examples_in
from results_folders import mask, write_model


def test_every_name_is_exported_and_documented():
    page = (ROOT / "docs/python.md").read_text()
    assert all(getattr(mmsca, name).__doc__ and name in page for name in mmsca.__all__)
    assert mmsca.__version__ == metadata.version("nnunet-mmmsca")


def test_the_manuals_example_runs(model, case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"model_dir": str(model), "case_dir": str(case)} | {
        s: str(case / f"{case.name}_{s}.nii.gz") for s in SUFFIXES
    }
    exec(examples_in("python.md")[1], names)
    from_arrays, from_files = (np.asarray(each.dataobj) for each in (names["mask"], names["result"].mask))
    assert from_files.any() and np.array_equal(np.array([0, 1, 2, 4])[from_arrays], from_files)
    names["untrained"].load_state_dict(names["trained"].state_dict())
    patch = torch.randn(1, 4, 16, 16, 16)
    torch.testing.assert_close(names["untrained"](patch), names["trained"](patch))
    with pytest.raises(mmsca.MMSCAError, match="needs affine"):
        names["segmenter"](np.ones((4, 9, 9, 9)))


def test_paths_may_be_strings_and_scores_are_data_frames(model, case, tmp_path):
    volumes = mmsca.predict(mmsca.Segmenter(str(model), mirror=False), str(case), str(tmp_path / "masks"))
    scores = mmsca.evaluate(str(case), str(tmp_path / "masks"), str(tmp_path / "scores.csv"))
    assert scores["predicted_ml"][0] == pytest.approx(volumes["WT_ml"][0]) and scores["dice"][0] > 0.7


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("api")
    models = [str(write_model(root, "A", mask(enhancing=10))), str(write_model(root, "B"))]
    return mmsca.compare(models, str(root / "report"), names=["nnU-Net", "Ours & co_1"])


def test_a_comparison_comes_back_as_data_frames_under_its_display_names(results):
    assert results.summary["ET"].to_dict() == pytest.approx({"nnU-Net": 2 / 3, "Ours & co_1": 1})
    assert results.summary["difference"].iloc[1] == pytest.approx(results.summary["Mean"].diff().iloc[1])
    assert set(results.scores["model"]) == set(results.summary.index) and str(results).endswith("report.html")
    page = results.path.read_text()
    anchors = re.findall(r' id="([^"]+)"', page)
    assert len(set(anchors)) == len(anchors) and set(re.findall(r'href="#([^"]+)"', page)) < set(anchors)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_latex_compiles_with_its_labels_and_citations(results):
    (folder := results.path.parent).joinpath("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{methods} Table \ref{tab:dice}."
        r"\input{tables}\bibliographystyle{plain}\bibliography{references}\end{document}"
    )
    latex = ["pdflatex", "-halt-on-error", "paper"]
    for command in (latex, ["bibtex", "paper"], latex, latex):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        assert not done.returncode, done.stdout
    assert "undefined" not in done.stdout and "multiply" not in done.stdout
