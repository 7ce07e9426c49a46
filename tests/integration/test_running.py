"""Many runs: their slots, their failures, their status, and the record of what they were made from."""

import hashlib
import io
import json
import multiprocessing
import os
import shutil
import signal
import sys
import time

import psutil
import pytest
from nnunetv2.training.nnUNetTrainer.variants.training_length.nnUNetTrainer_Xepochs import nnUNetTrainer_100epochs

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.nnunet.plans import Experiment
from nnunet_mmmsca.study.cluster import record_jobs
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.runner import Runner, Slot, visible_gpus
from nnunet_mmmsca.study.runs import list_runs
from nnunet_mmmsca.study.status import State, read_states, read_status, write_state
from nnunet_mmmsca.study.workspace import Workspace
from nnunet_mmmsca.training.resumable import follow_planned_schedule

from helpers import DATASET, brief, edit, rows_of, start

MODEL = f"nnUNet_results/{DATASET}/{{}}__nnUNetPlans__3d_fullres_tiny_2epochs"
NOTING = """
import os, pathlib, time
from nnunet_mmmsca.training.trainers import StockTrainer

class Noting(StockTrainer):
    def run_training(self):
        gpu, logs = os.environ["CUDA_VISIBLE_DEVICES"], pathlib.Path(self.output_folder).parents[3] / "logs"
        if gpu == "5":
            raise RuntimeError("CUDA out of memory on 5\\nA hint follows the error.")
        while sum("CUDA" in state.read_text() for state in logs.glob("*.state.json")) < 2:
            time.sleep(0.1)
        raise RuntimeError("done on 7")
"""
SILENT = """
from nnunet_mmmsca.training.trainers import StockTrainer

class Silent(StockTrainer):
    def run_training(self): ...
    def perform_actual_validation(self, save_probabilities=False): ...
"""
PREPROCESSED = f"nnUNet_preprocessed/{DATASET}"


@pytest.mark.parametrize(
    ("named", "count", "expected"), [(None, 3, "0 1 2"), ("3, 1", 2, "3 1"), ("GPU-a,GPU-b,-1,0", 2, "GPU-a GPU-b")]
)
def test_only_visible_gpus_are_used(monkeypatch, named, count, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", named or "")
    if named is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert visible_gpus(count) == expected.split()


@pytest.mark.slow
def test_each_gpu_has_one_run_at_a_time_and_a_full_one_does_not_take_them_all(study, monkeypatch, tmp_path):
    """Real workers, on a trainer that only says where it ran. On GPU 7 it is busy until 5 has failed twice."""
    (tmp_path / "own").mkdir()
    (tmp_path / "own/noting.py").write_text(NOTING)
    monkeypatch.setenv("nnUNet_extTrainer", str(tmp_path / "own"))
    runs = plan(study, "Noting", folds=[0, 1, 2, 3])
    failures = Runner([Slot("cpu", 1, gpu) for gpu in ("5", "7")]).run(runs)
    causes = sorted(failure.split("RuntimeError: ")[1].partition(". Its log")[0] for failure in failures)
    assert causes == ["CUDA out of memory on 5"] * 2 + ["done on 7"] * 2


def test_runs_go_on_when_nothing_reads_the_progress_any_more(study, monkeypatch):
    runs, (reader, writer) = plan(study, "StockTrainer", folds=[0]) * 2, os.pipe()
    monkeypatch.setattr(sys, "stderr", io.TextIOWrapper(io.FileIO(writer, "w"), write_through=True))
    lines = ["12:00: Epoch 0", "12:00: Epoch 1"]

    class Brief:
        def __init__(self, *_): ...
        def stop(self): ...
        def wait(self, on_line):
            if lines:
                os.close(reader)
            while lines:
                on_line(lines.pop(0))
            return State("finished")

    monkeypatch.setattr("nnunet_mmmsca.study.runner.Worker", Brief)
    assert Runner([Slot("cpu", 1)]).run(runs) == []


@pytest.mark.slow
def test_a_killed_run_stops_no_other_and_status_follows_them(mmsca, study):
    brief(study)
    arguments = ("study", "--demo", "-o", study, "-f", 1, 2, "--epochs", 1, "-tr", "MMSCATrainer")

    def states():
        return {run.fold: run.state for run in read_status(study) if run.model.endswith("1epochs")}

    with start("mmsca", *arguments) as process:
        children = psutil.Process(process.pid).children
        while not (workers := [child for child in children() if "fold_1.stop" in "".join(child.cmdline())]):
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.05)
        assert states()["1"] == "running" and states()["2"] in ("running", "waiting")
        workers[0].kill()
        output = process.communicate()[0]
    assert process.returncode == 1 and "MMSCATrainer fold 1 failed: killed by SIGKILL" in output
    assert states() == {"1": "failed", "2": "finished"}
    assert "in fold 2." in (study / "report/report.md").read_text()
    status = mmsca("status", study)
    assert "fold 1 failed: killed by SIGKILL" in status and "fold_1.log" in status and "1 failed, 3 finished" in status
    with start("mmsca", *arguments) as process:
        while states()["1"] != "running":
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGKILL)
    assert states() == {"1": "stopped", "2": "finished"}


def test_a_failure_is_named_with_its_cause_and_log(mmsca, study, demo_arguments):
    fold = study / MODEL.format("MMSCATrainer") / "fold_0"
    (fold / "validation/summary.json").write_text('{"foreground_mean"')  # As a kill would leave it.
    (fold / "checkpoint_final.pth").write_text("spoilt")
    message = mmsca(*demo_arguments, "-o", study, fails=True)
    assert "MMSCATrainer fold 0 failed: " in message and str(study / "logs") in message
    assert (cause := read_status(study)[0].cause) and cause.removesuffix(".") in message


def test_status_reads_a_study_that_recorded_no_states(mmsca, study):
    for file in (*study.glob("logs/*.json"), study / "study.json"):
        file.unlink()
    fold = study / MODEL.format("MMSCATrainer") / "fold_0"
    dice = json.loads((fold / "validation/summary.json").read_text())["foreground_mean"]["Dice"]
    assert mmsca("status", study).splitlines()[1].split()[1:] == ["0", "finished", "2/2", f"{dice:.3f}"]
    shutil.rmtree(fold / "validation")
    (fold / "checkpoint_final.pth").unlink()
    log = next(fold.glob("training_log*"))
    log.write_text(log.read_text().partition("Epoch 1")[0])
    stopped = read_status(study)[0]
    assert (stopped.state, stopped.epoch) == ("stopped", 1)
    assert f"Epoch time: {stopped.seconds_left:g}" in log.read_text()
    assert "not a study" in mmsca("status", study / "phantoms", fails=True)


def test_status_still_shows_the_runs_while_slurm_does_not_answer(mmsca, study, tmp_path, monkeypatch):
    (squeue := tmp_path / "squeue").write_text("#!/bin/sh\necho Unable to contact slurm controller >&2; exit 1")
    squeue.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    name = next(iter(read_states(workspace := Workspace(study))))
    write_state(workspace, name, State("running", 2, job="7"))
    record_jobs(workspace, {"7": name})
    assert "Runs: 1 unknown, 1 finished." in mmsca("status", study) and "Unable to contact" in mmsca.log
    assert "Cannot tell whether" in mmsca("study", "--demo", "-o", study, fails=True)


def test_a_process_that_nnunet_forks_ends_on_sigterm_whatever_handler_we_have(study):
    previous = signal.signal(signal.SIGTERM, handler := lambda *_: None)
    with Workspace(study).output_to_log():
        (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=(5,))).start()
    assert signal.signal(signal.SIGTERM, previous) is handler
    child.terminate()
    child.join()
    assert child.exitcode == -signal.SIGTERM


def test_the_report_says_what_it_was_made_from(finished_study):
    rows = dict(rows_of(finished_study / "report", "Provenance"))
    sources = json.loads((finished_study / "nnUNet_raw" / DATASET / "sources.json").read_text())
    digests = json.dumps({case: entry["sha256"] for case, entry in sources.items()}, sort_keys=True)
    assert rows["Data"] == hashlib.sha256(digests.encode()).hexdigest() and len(rows["Splits"]) == 64
    assert "epochs 2" in rows["Settings"] and "nnunetv2 2.8" in rows["Trained with"]
    assert rows["Trained on"].startswith("CPU") and rows["Trained on"].endswith("(2 of 2 runs)")


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("splits_final.json", lambda folds: folds[0]["train"].pop(), "has changed since"),
        (
            "nnUNetPlans.json",
            lambda p: p["configurations"]["3d_fullres_tiny_2epochs"].update(batch_size=3),
            "batch_size",
        ),
        ("dataset.json", lambda dataset: dataset["labels"].popitem(), "another labels"),
    ],
)
def test_results_are_not_reused_after_an_edit_by_hand(mmsca, study, demo_arguments, file, change, cause):
    edit(study / PREPROCESSED / file, change)
    assert cause in mmsca(*demo_arguments, "-o", study, fails=True)


def test_preprocessed_data_is_not_reused_for_another_spacing(mmsca, study):
    own = {"coarse": {"inherits_from": "3d_fullres_tiny_2epochs", "spacing": [9, 9, 9]}}
    edit(study / PREPROCESSED / "nnUNetPlans.json", lambda plans: plans["configurations"].update(own))
    assert "data_identifier of its own" in mmsca("study", "--demo", "-o", study, "-c", "coarse", fails=True)


def plan(study, name, **options):
    workspace = Workspace(study)
    experiment = Experiment.read(workspace.preprocessed / "nnUNetPlans.json", "3d_fullres_tiny_2epochs")
    return list_runs(workspace, experiment, StudyOptions(trainers=[name], **options))


def test_a_worker_that_cannot_start_fails_its_run_and_frees_its_slot(study, monkeypatch):
    runs = plan(study, "MMSCATrainer", folds=[1, 2])
    monkeypatch.setattr(sys, "executable", str(study / "no python"))
    failures = Runner([Slot("cpu", 1)]).run(runs)
    assert len(failures) == 2 and all("could not start" in failure for failure in failures)
    assert [run.state for run in read_status(study) if run.fold != "0"] == ["failed"] * 2


def test_a_fold_without_its_validation_is_not_finished(study):
    shutil.rmtree(study / MODEL.format("MMSCATrainer") / "fold_0/validation")
    assert [run.state for run in read_status(study)] == ["stopped", "finished"]


def test_a_trainer_that_writes_no_summary_is_named(mmsca, study, monkeypatch, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/silent.py").write_text(SILENT)
    monkeypatch.setenv("nnUNet_extTrainer", str(tmp_path / "own"))
    message = mmsca("study", "--demo", "-o", study, "-f", 0, "--epochs", 2, "-tr", "Silent", fails=True)
    assert "Silent ended without writing validation/summary.json" in message


def test_a_trainer_keeps_its_own_schedule_or_is_refused_with_another(mmsca, study, make_trainer):
    message = mmsca("study", "--demo", "-o", study, "-tr", "nnUNetTrainer_100epochs", fails=True)
    assert "sets num_epochs to 100, but the configuration sets it to 3" in message
    trainer = make_trainer(nnUNetTrainer_100epochs)
    with pytest.raises(MMSCAError, match="sets num_epochs to 100"):
        follow_planned_schedule(trainer)
    del trainer.configuration_manager.configuration["num_epochs"]
    follow_planned_schedule(trainer)
    assert (trainer.num_epochs, trainer.num_iterations_per_epoch) == (100, 4)
