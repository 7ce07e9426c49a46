"""That the benchmarks run and add up. How fast anything is belongs in results/."""

import re

import pytest
from helpers import FOLDERS, snapshot
from preprocessed import write_preprocessed


def test_bench_train_prints_ratios_and_leaves_the_users_folders_alone(mmsca, tmp_path, monkeypatch):
    write_preprocessed(tmp_path)
    for name in FOLDERS:
        monkeypatch.setenv(name, str(tmp_path / name))
    before = snapshot(tmp_path)
    assert "configuration 3d_fullres is preprocessed" in mmsca("bench", "train", "-d", 1, fails=True)
    output = mmsca("bench", "train", "-d", 1, "-c", "3d", "-device", "cpu", "--seconds", 0)
    rows = re.findall(r"\| ([\d.]+) \| ([\d.]+) \(([\d.]+)×\) \|", output.replace(",", ""))
    assert len(rows) == 3
    for peer, ours, ratio in rows:
        assert float(peer) / float(ours) == pytest.approx(float(ratio), rel=0.1)
    assert snapshot(tmp_path) == before
