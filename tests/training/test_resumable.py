"""No way of ending a run loses it."""

import contextlib
import multiprocessing
import os
import resource
import signal
import socket
import time
from pathlib import Path

import psutil
import pytest
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import distributed

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.training.engine.loader import seed_generators
from nnunet_mmmsca.training.resumable import StopRequest, follow_planned_schedule
from nnunet_mmmsca.training.trainers import (
    FastUNetTrainer,
    MMSCATrainer,
    MMSCATrainer_fast,
    MMSCATrainer_paper,
    StockTrainer,
)

from helpers import DATASET, start
from preprocessed import write_preprocessed

both_loops = pytest.mark.parametrize("kind", [StockTrainer, MMSCATrainer])


def load(trainer_or_folder, name):
    folder = getattr(trainer_or_folder, "output_folder", trainer_or_folder)
    return torch.load(Path(folder, f"checkpoint_{name}.pth"), weights_only=False)


def after_steps(trainer, count, action, *, step="train_step"):
    """Calls `action` after the step with this number and after each later one."""
    original, taken = getattr(trainer, step), []

    def counted(batch):
        taken.append(original(batch))
        if len(taken) >= count:
            action(taken[-1])
        return taken[-1]

    setattr(trainer, step, counted)
    return trainer


def resume(trainer):
    maybe_load_checkpoint(trainer, continue_training=True, validation_only=False)
    trainer.run_training()
    return trainer


def same_weights(first, second):
    return all(map(torch.equal, first["network_weights"].values(), second["network_weights"].values()))


def test_a_seed_fixes_the_weights_and_without_one_runs_differ(make_trainer):
    def trained(**settings):
        trainer = make_trainer(MMSCATrainer, num_epochs=1, **settings)
        trainer.disable_checkpointing = True
        trainer.run_training()
        return {"network_weights": trainer.network.state_dict()}

    first = trained(seed=1)
    assert same_weights(first, trained(seed=1)) and not same_weights(first, trained(seed=2))
    assert not same_weights(trained(), trained())


@pytest.mark.parametrize(
    ("kind", "step", "count"),
    [
        (MMSCATrainer, "train_step", 6),
        (MMSCATrainer, "validation_step", 1),
        (MMSCATrainer_paper, "train_step", 6),
        (MMSCATrainer_fast, "train_step", 2),
    ],
)
def test_a_stopped_run_resumes_to_the_weights_of_an_unbroken_one(make_trainer, kind, step, count):
    unbroken = make_trainer(kind, seed=3)
    unbroken.run_training()
    expected = load(unbroken, "final")
    Path(unbroken.output_folder).rename(unbroken.output_folder + "_unbroken")
    stopped = after_steps(make_trainer(kind, seed=3), count, lambda _: signal.raise_signal(signal.SIGTERM), step=step)
    with pytest.raises(SystemExit, match="143"):
        stopped.run_training()
    final = load(resume(make_trainer(kind)), "final")  # The checkpoint has the seed.
    assert same_weights(final, expected)
    for key in ("train_losses", "val_losses", "lrs"):
        assert final["logging"][key] == expected["logging"][key]


def test_the_baseline_takes_nnunets_steps_and_writes_all_its_entries(make_trainer):
    checkpoints = []
    for kind in (nnUNetTrainer, StockTrainer):
        trainer = make_trainer(kind, num_epochs=2)
        follow_planned_schedule(trainer)
        seed_generators(0)
        trainer.run_training()
        checkpoints.append(load(trainer, "final"))
    theirs, ours = checkpoints
    torch.testing.assert_close(ours["network_weights"], theirs["network_weights"], atol=1e-4, rtol=0)
    assert ours.keys() > theirs.keys() and ours["current_epoch"] == theirs["current_epoch"]
    assert ours["logging"]["train_losses"] == pytest.approx(theirs["logging"]["train_losses"], abs=1e-4)


def test_the_engine_continues_from_a_checkpoint_of_nnunets_own(make_trainer):
    theirs = make_trainer(nnUNetTrainer, num_epochs=1)
    follow_planned_schedule(theirs)
    theirs.run_training()
    ours = make_trainer(FastUNetTrainer, num_epochs=2)
    ours.load_checkpoint(str(Path(theirs.output_folder, "checkpoint_final.pth")))
    ours.run_training()
    final = load(ours, "final")
    assert final["logging"]["train_losses"][0] == load(theirs, "final")["logging"]["train_losses"][0]
    assert len(final["logging"]["train_losses"]) == 2
    theirs.network.load_state_dict(final["network_weights"])


@both_loops
def test_starting_again_is_refused_and_changes_no_checkpoint(make_trainer, kind):
    first = make_trainer(kind, num_epochs=1)
    first.run_training()
    before = load(first, "final")
    with pytest.raises(MMSCAError, match="Add --c"):
        make_trainer(kind).run_training()
    assert same_weights(load(first, "final"), before)


@both_loops
@pytest.mark.parametrize("saving_often", [True, False])
def test_divergence_stops_the_run_and_keeps_a_good_checkpoint(make_trainer, kind, saving_often):
    trainer = make_trainer(kind)
    trainer.seconds_between_checkpoints = 0 if saving_often else 300
    after_steps(trainer, 6, lambda _: next(trainer.network.parameters()).data.fill_(torch.nan))
    with pytest.raises(MMSCAError, match="diverged"):
        trainer.run_training()
    assert load(resume(make_trainer(kind)), "final")["current_epoch"] == 3


@pytest.mark.parametrize(("bad_steps", "stops"), [(1, False), (100, True)])
def test_only_a_loss_that_stays_non_finite_stops_the_run(make_trainer, bad_steps, stops):
    """The weights stay finite, as when the gradient scaler skips steps."""
    losses = iter([torch.nan] * bad_steps)
    trainer = after_steps(make_trainer(StockTrainer), 4, lambda result: result.update(loss=next(losses, 0.0)))
    with pytest.raises(MMSCAError, match="loss was not finite") if stops else contextlib.nullcontext():
        trainer.run_training()
    assert Path(trainer.output_folder, "checkpoint_final.pth").exists() != stops


@both_loops
def test_a_write_that_fails_stops_the_run_and_keeps_the_last_checkpoint(make_trainer, kind):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    trainer = make_trainer(kind)
    trainer.seconds_between_checkpoints = 0
    after_steps(trainer, 3, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1])))
    try:
        with pytest.raises(MMSCAError, match="disk may be full"):
            trainer.run_training()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(load(trainer, "latest")["mmsca_resume"]["losses"]) == 2
    assert list(Path(trainer.output_folder).glob("*.partial")) == []


def test_an_extended_run_resumes_from_its_extension(make_trainer):
    (first := make_trainer(MMSCATrainer, num_epochs=1)).run_training()
    (stale := Path(first.output_folder, "validation/case.npz")).parent.mkdir()
    stale.touch()
    extended = after_steps(make_trainer(MMSCATrainer), 6, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        resume(extended)
    again = make_trainer(MMSCATrainer)
    maybe_load_checkpoint(again, continue_training=True, validation_only=False)
    assert again.current_epoch == 2 and not stale.exists()


def test_data_that_is_not_preprocessed_is_refused_with_the_command_for_it(make_trainer):
    with pytest.raises(MMSCAError, match=r"nnUNetv2_preprocess -d 1 -plans_name nnUNetPlans -c 3d$"):
        make_trainer(StockTrainer, data_identifier="missing").run_training()


def test_a_fold_that_the_splits_lack_is_refused_only_if_it_would_leak_a_patient(make_trainer):
    trainer = make_trainer(StockTrainer, fold=7)
    training, validation = trainer.do_split()
    trainer.dataset_json["mmsca_patients"] = dict.fromkeys((training[0], validation[0]), "one")
    with pytest.raises(MMSCAError, match="has no fold 7"):
        trainer.do_split()


def test_a_state_whose_loss_is_not_finite_never_replaces_a_good_one(make_trainer):
    trainer = after_steps(make_trainer(StockTrainer), 7, lambda result: result.update(loss=torch.nan))
    trainer.seconds_between_checkpoints = 0
    with pytest.raises(MMSCAError, match="diverged"):
        trainer.run_training()
    latest = load(trainer, "latest")
    assert (latest["current_epoch"], len(latest["mmsca_resume"]["losses"])) == (1, 2)


def test_a_loader_that_fails_to_start_leaves_no_process_to_wait_for(make_trainer, monkeypatch):
    trainer = make_trainer(StockTrainer)
    monkeypatch.setenv("nnUNet_n_proc_DA", "1")
    Path(trainer.preprocessed_dataset_folder, f"{trainer.do_split()[1][0]}.pkl").write_text("spoilt")
    with pytest.raises(RuntimeError, match="background worker") as failure:  # Its traceback keeps the loader alive.
        trainer.run_training()
    for process in multiprocessing.active_children():
        process.join(5)
    assert multiprocessing.active_children() == [], failure


def train_command(root, trainer, *flags, **variables):
    return start("nnUNetv2_train", 1, "3d", 0, "-tr", trainer, "-device", "cpu", *flags, root=root, **variables)


def read_until(process, text):
    assert any(text in line for line in process.stdout), f"ended without {text!r}"


def test_ctrl_c_and_sigterm_save_while_loader_processes_get_them_too(tmp_path):
    write_preprocessed(tmp_path, num_epochs=1000)
    fold, epoch = tmp_path / "nnUNet_results" / DATASET / "StockTrainer__nnUNetPlans__3d/fold_0", 0
    for number, flags in ((signal.SIGINT, []), (signal.SIGTERM, ["--c"])):
        process = train_command(tmp_path, "StockTrainer", *flags, nnUNet_n_proc_DA="2")
        read_until(process, f"Epoch {epoch + 1}")
        os.killpg(process.pid, number)
        output = process.communicate(timeout=120)[0]
        assert process.returncode == 128 + number and "Traceback" not in output, output
        assert load(fold, "latest")["current_epoch"] > epoch
        epoch = load(fold, "latest")["current_epoch"]


def test_loader_processes_end_with_a_killed_trainer(tmp_path):
    write_preprocessed(tmp_path, num_epochs=1000)
    with train_command(tmp_path, "StockTrainer", nnUNet_n_proc_DA="2") as process:
        read_until(process, "Epoch 0")
        assert len(psutil.Process(process.pid).children()) >= 2
        process.kill()
        process.communicate(timeout=60)  # They hold its output open.


@pytest.mark.slow
def test_kill_9_in_the_middle_of_a_save_loses_nothing(tmp_path):
    write_preprocessed(tmp_path, num_epochs=1000)
    (tmp_path / "mine.py").write_text(
        "from nnunet_mmmsca.training.trainers import MMSCATrainer\n"
        "class Saver(MMSCATrainer): seconds_between_checkpoints = 0"
    )
    fold = tmp_path / "nnUNet_results" / DATASET / "Saver__nnUNetPlans__3d/fold_0"
    with train_command(tmp_path, "Saver", nnUNet_extTrainer=str(tmp_path)) as process:
        read_until(process, "Epoch 2")
        while True:
            time.sleep(0.003)
            process.send_signal(signal.SIGSTOP)
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            if (fold / "checkpoint_latest.pth.partial").exists():
                break
            process.send_signal(signal.SIGCONT)
        process.kill()
    epoch = load(fold, "latest")["current_epoch"]
    with train_command(tmp_path, "Saver", "--c", nnUNet_extTrainer=str(tmp_path)) as process:
        assert next(line for line in process.stdout if ": Epoch" in line).split()[-1] == str(epoch) != "0"
        read_until(process, "Epoch time")
        process.kill()


def _signal_one_rank(rank, rendezvous):
    distributed.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    with StopRequest() as stop:
        assert stop.received() == 0
        if rank == 1:
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGINT):  # The last two as from a dying parent.
                signal.raise_signal(number)
        assert stop.received() == signal.SIGTERM
    distributed.destroy_process_group()


def test_under_ddp_a_signal_to_one_rank_stops_all_after_the_same_step(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # Loopback.
    torch.multiprocessing.spawn(_signal_one_rank, ((tmp_path / "rendezvous").as_uri(),), nprocs=2)
