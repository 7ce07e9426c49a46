"""`mmsca study --slurm`. The marked tests need the Slurm that `with_slurm.sh` starts."""

import os
import re
import subprocess
import time

import pytest

from nnunet_mmmsca.brats.phantoms import write_phantoms
from nnunet_mmmsca.study.cluster import Cluster
from nnunet_mmmsca.study.status import read_status

from helpers import DATASET, examples_in, rows_of, run

SMALL = ("--slurm", "-device", "cpu", "--sbatch", "cpus-per-task=1", "mem=4G")
EPOCHS = 15  # Slurm looks at time limits only twice a minute.


def slurm(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout


def wait_for(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, slurm("squeue")
        time.sleep(0.5)
    return found


@pytest.fixture
def _own_slurm():
    """These tests signal jobs, so they never touch a real cluster."""
    assert "SLURM_CONF" in os.environ and re.search(r"ClusterName\s+= test", slurm("scontrol", "show", "config"))


@pytest.mark.slurm
@pytest.mark.usefixtures("_own_slurm")
def test_runs_resume_after_a_timeout_and_a_preemption_and_the_last_job_reports(tmp_path):
    study = tmp_path / "a study"
    arguments = ("study", "--demo", "-o", study, "-f", 0, "--epochs", EPOCHS)
    assert "Submitted 4 jobs" in run("mmsca", *arguments, *SMALL, "--partition", "main", "--time", "1-00:30")
    assert set(slurm("squeue", "--noheader", "--format=%P %l").splitlines()) == {"main 1-00:30:00"}
    for flags in (SMALL, ()):
        assert "Another study is running" in run("mmsca", *arguments, *flags, fails=True)

    def training(trainer, epoch):
        own = [each for each in read_status(study) if each.model.startswith(trainer)]
        return own[0].state == "running" and own[0].epoch >= epoch and own[0]

    timed_out = wait_for(lambda: training("MMSCATrainer", 1))
    assert timed_out.seconds_left > 0 and timed_out.dice is not None
    slurm("scontrol", "update", f"JobId={timed_out.job}", "TimeLimit=2")  # Minutes, so the job's time is nearly up.
    wait_for(lambda: "Restarts=1" in slurm("scontrol", "show", "job", timed_out.job))
    slurm("scontrol", "update", f"JobId={timed_out.job}", "TimeLimit=60")
    reached = read_status(study)[0].epoch
    wait_for(lambda: training("MMSCATrainer", reached + 1))
    slurm("sbatch", "--partition=urgent", "--cpus-per-task=2", "--mem=1G", "--output=/dev/null", "--wrap=true")
    wait_for(lambda: "Restarts=2" in slurm("scontrol", "show", "job", timed_out.job))
    assert not (study / "report").exists() and read_status(study)[0].state == "waiting"
    wait_for(lambda: not slurm("squeue", "--noheader"))
    assert [(each.state, each.epoch) for each in read_status(study)] == [("finished", EPOCHS)] * 2
    assert "Provenance" in (study / "report/report.md").read_text()
    log = timed_out.log.read_text()
    assert log.count("Stopped by SIGTERM") == 2 and log.count("Epoch time") == EPOCHS


@pytest.mark.slurm
@pytest.mark.usefixtures("_own_slurm")
def test_a_failed_job_stops_no_other_and_a_refused_one_leaves_none(tmp_path):
    arguments = ("study", "--demo", "-o", tmp_path, "-f", 0, 1, "--epochs", 1, "-tr", "MMSCATrainer", *SMALL)
    assert "nvalid partition" in run("mmsca", *arguments, "--partition", "nowhere", fails=True)
    assert not slurm("squeue", "--noheader")
    spoilt = tmp_path / "nnUNet_results" / DATASET / "MMSCATrainer__nnUNetPlans__3d_fullres_tiny_1epochs/fold_0"
    spoilt.mkdir(parents=True)
    (spoilt / "checkpoint_latest.pth").write_text("spoilt")
    run("mmsca", *arguments)
    wait_for(lambda: not slurm("squeue", "--noheader"))
    assert [each.state for each in read_status(tmp_path)] == ["failed", "finished"]
    assert "it leaves out folds 0, 2, 3, 4" in (tmp_path / "report/report.md").read_text()


@pytest.mark.slurm
@pytest.mark.usefixtures("_own_slurm")
def test_a_job_in_place_finds_a_users_trainer_and_gets_all_its_cores(tmp_path):
    write_phantoms(tmp_path / "scans", count=5)
    run("mmsca", "convert", tmp_path / "scans", "-d", 502, root=tmp_path)
    (file := tmp_path / "my_trainers.py").write_text(examples_in("own-trainer.md")[2])
    flags = ("-f", 0, "--preset", "tiny", "--epochs", 1, "-tr", f"{file}:ShiftTrainer", *SMALL, "cpus-per-task=2")
    run("mmsca", "study", "-d", 502, "-o", study := tmp_path / "study", *flags, root=tmp_path)
    wait_for(lambda: not slurm("squeue", "--noheader"))
    assert [each.state for each in read_status(study)] == ["finished"]
    assert "2 cores of" in dict(rows_of(study / "report", "Provenance"))["Trained on"]


@pytest.mark.parametrize(
    ("time", "minutes"),
    [("90", 90), ("90:30", 90), ("12:05:00", 725), ("2-0", 2880), ("1-2:03", 1563), ("1-0:5:9", 1445)],
)
def test_time_is_read_as_sbatch_reads_it(time, minutes):
    assert Cluster(time=time).minutes == minutes


def test_a_users_own_request_replaces_the_default_that_it_would_clash_with():
    assert Cluster().options("cuda") == {"requeue": True, "cpus-per-task": "12", "mem": "48G", "gres": "gpu:1"}
    given = Cluster(account="lab", sbatch=["gpus=a100:1", "mem-per-cpu=4G", "exclusive"]).options("cuda")
    assert Cluster(sbatch=["gres=tmpfs:10G"]).options("cuda")["gres"] == "gpu:1,tmpfs:10G"
    assert given.keys() == {"requeue", "account", "cpus-per-task", "gpus", "mem-per-cpu", "exclusive"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--partition", "gpu"], "goes with --slurm"),
        (["--slurm", "--time", "12h"], "written as for sbatch"),
        (["--slurm", "--time", "2:00"], "at least 5 minutes"),
        (["--slurm", "--account", "lab\necho"], "written like mem=48G"),
        (["--slurm", "--sbatch", "dependency=1"], "itself"),
        (["--slurm"], "not on the PATH"),
    ],
)
def test_what_cannot_be_submitted_is_refused_before_any_work(mmsca, tmp_path, monkeypatch, flags, cause):
    monkeypatch.setenv("PATH", "")
    assert cause in mmsca("study", tmp_path, "-o", tmp_path / "out", *flags, fails=True)
    assert not (tmp_path / "out").exists()
