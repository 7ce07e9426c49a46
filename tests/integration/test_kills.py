"""A study is killed at a random moment, with all its processes, and then run again."""

import json
import os
import random
import shutil
import signal
import subprocess
import time

import nibabel
import pytest
import torch

from nnunet_mmmsca.nnunet.folders import Fold

from helpers import run, snapshot, start

KILLS = 10
ARGUMENTS = ("study", "--demo", "-f", 0, "--epochs", 1, "-o")
READERS = {
    ".json": lambda path: json.loads(path.read_text()),
    ".pth": lambda path: torch.load(path, weights_only=False),
    ".gz": lambda path: nibabel.load(path).get_fdata(),
}

pytestmark = pytest.mark.kill


@pytest.fixture(scope="module", autouse=True)
def _on_one_core():
    """The runs then go one after the other, so that a late kill finds one of them finished."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % len(cores)]])
    yield
    os.sched_setaffinity(0, cores)


@pytest.fixture(scope="module")
def seconds(tmp_path_factory):
    """What a whole study takes here, beside as many others as will run."""
    began = time.monotonic()
    run("mmsca", *ARGUMENTS, tmp_path_factory.mktemp("whole"))
    return time.monotonic() - began


def killed_after(seconds, folder):
    with start("mmsca", *ARGUMENTS, folder) as process:
        try:
            assert process.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
    return process.returncode == -signal.SIGKILL


@pytest.mark.parametrize("part", range(KILLS))
def test_a_killed_study_finishes_with_whole_files_and_repeats_no_finished_run(tmp_path, seconds, part):
    """Each tenth of the study's time gets one kill."""
    moment = seconds * (part + random.Random(part).random()) / KILLS
    while not killed_after(moment, tmp_path):  # It was quicker this time.
        shutil.rmtree(tmp_path)
        moment *= 0.9
    finished = {fold: snapshot(fold) for fold in tmp_path.glob("nnUNet_results/*/*/fold_0") if Fold(fold).is_finished}
    trained = {file: file.stat().st_mtime_ns for file in tmp_path.glob("nnUNet_results/*/*/*/checkpoint_final.pth")}
    print(f"Killed after {moment:.0f} s with {len(trained)} trained and {len(finished)} finished.")
    run("mmsca", *ARGUMENTS, tmp_path)
    assert all(snapshot(fold) == before for fold, before in finished.items())
    assert all(file.stat().st_mtime_ns == before for file, before in trained.items())
    assert "Runs: 2 finished." in run("mmsca", "status", tmp_path) and (tmp_path / "report/report.html").exists()
    for path in tmp_path.rglob("*"):
        assert "partial" not in path.name
        READERS.get(path.suffix, str)(path)
