"""nnU-Net's trainer with a loop that can stop and resume at any step."""

from __future__ import annotations

import copy
import math
import multiprocessing
import random
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from types import FrameType
from typing import Any, SupportsFloat

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import distributed, nn

from nnunet_mmmsca.brats.dataset_json import PATIENTS_KEY
from nnunet_mmmsca.brats.patients import find_leaks, take_share
from nnunet_mmmsca.errors import DivergedError, MMSCAError
from nnunet_mmmsca.nnunet.config import RECIPE_SETTINGS, RunConfig, Schedule, require_one_schedule
from nnunet_mmmsca.nnunet.folders import LATEST_CHECKPOINT, Fold
from nnunet_mmmsca.nnunet.plans import preprocess_command
from nnunet_mmmsca.training import upstream
from nnunet_mmmsca.training.tracking import add_tensorboard
from nnunet_mmmsca.utils.files import JsonObject, atomic_file, read_json

RESUME_KEY = "mmsca_resume"
NON_FINITE_STEPS = 20  # Fewer in a row can be float16 overflows, whose steps the gradient scaler skips.

type Batch = dict[str, Any]  # As nnU-Net's loader gives it: "data", "target" and "keys".


RESUME_ADVICE = "The last good checkpoint, if there is one, is kept, and --c continues from it."


REPEATED_SIGINT_SECONDS = 2  # When the parent of DDP ranks dies, each of its threads sends the ranks a SIGINT.
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class ResumableTrainer(nnUNetTrainer):
    """A resumable trainer that reads its schedule from the plans. Network, loader and arithmetic are nnU-Net's."""

    seconds_between_checkpoints = 300

    def __init__(
        self,
        plans: JsonObject,
        configuration: str,
        fold: int,
        dataset_json: JsonObject,
        device: torch.device = torch.device("cuda"),  # noqa: B008 (nnU-Net records this exact signature)
    ) -> None:
        super().__init__(plans, configuration, fold, dataset_json, device)
        follow_planned_schedule(self)
        add_tensorboard(self)
        self.config = self.config_from_plans(self.configuration_manager.configuration)
        self.label_fraction = self.config.label_fraction  # nnU-Net saves it in debug.json, where a report reads it.
        self._resumed: JsonObject | None = None  # What the loaded checkpoint holds under RESUME_KEY.
        self._losses: list[SupportsFloat] = []  # The current epoch's, one per step. They may still be on the device.
        self._last_loss: SupportsFloat = 0.0
        self._saved_at = time.monotonic()
        self._ends_loaders = False

    @classmethod
    def config_from_plans(cls, configuration: JsonObject) -> RunConfig:
        """Read the settings, and refuse any that this trainer would ignore although the folder's name states them."""
        config = RunConfig.from_plans(configuration)
        if ignored := [name for name in config.to_plans() if name in RECIPE_SETTINGS]:
            raise MMSCAError(
                f"{cls.__name__} keeps nnU-Net's own recipe, and cannot follow {', '.join(ignored)}. "
                "FastUNetTrainer can."
            )
        return config

    @property
    def results(self) -> Fold:
        return Fold(Path(self.output_folder))

    @property
    def finished(self) -> bool:
        return self.current_epoch >= self.num_epochs

    @property
    def plain_network(self) -> nn.Module:
        return upstream.unwrapped(self.network)

    def do_split(self) -> tuple[list[str], list[str]]:
        training, validation = super().do_split()
        splits = Path(self.preprocessed_dataset_folder_base, "splits_final.json")
        drawn = self.fold != "all" and self.fold >= len(read_json(splits))
        if drawn and find_leaks([{"train": training, "val": validation}], self.dataset_json.get(PATIENTS_KEY, {})):
            raise MMSCAError(f"{splits} has no fold {self.fold}, and nnU-Net's random one has a patient on both sides.")
        if (share := self.label_fraction) < 1:
            with suppress(MMSCAError):  # The share rounds to all of them.
                training, _ = take_share(training, self.dataset_json, share)
            self.print_to_log_file(f"With {100 * share:g}% of the patients, {len(training)} training cases remain.")
        return training, validation

    def get_dataloaders(self) -> tuple[Iterator[Batch], Iterator[Batch]]:
        """Start the loaders with signals blocked: one killed by Slurm's SIGTERM could hold a lock and block saving."""
        with block_signals() if self._ends_loaders else nullcontext():
            return super().get_dataloaders()

    def run_training(self) -> None:
        self._require_preprocessed_data()
        self._refuse_to_overwrite()
        earlier_children, self._ends_loaders = set(multiprocessing.active_children()), True
        with StopRequest() as stop:
            try:
                self._reopen_if_extended()
                self.on_train_start()
                if self._resumed and self.local_rank == 0:
                    restore_random_state(self._resumed["random"], self.device)
                while not self.finished:
                    self._run_epoch(stop)
                self.on_train_end()
                self._exit_if(stop.received())
            except OSError as error:
                raise MMSCAError(f"Training stopped: {error}. {RESUME_ADVICE}") from error
            finally:
                upstream.close_loader(self.dataloader_train)
                upstream.close_loader(self.dataloader_val)
                for process in set(multiprocessing.active_children()) - earlier_children:
                    process.kill()  # Left by a loader that failed to start. It would survive Python's SIGTERM at exit.

    def _require_preprocessed_data(self) -> None:
        if not Path(self.preprocessed_dataset_folder).is_dir():
            plans = self.plans_manager
            command = preprocess_command(plans.dataset_name, plans.plans_name, self.configuration_name)
            raise MMSCAError(f"This configuration is not preprocessed. Run: {command}")

    def _refuse_to_overwrite(self) -> None:
        if self._resumed is None and (checkpoints := self.results.checkpoints()):
            raise MMSCAError(
                f"{checkpoints[0]} exists, and starting again would overwrite it. "
                f"Add --c to continue or --val to validate, or remove {self.output_folder} to start again."
            )

    def _reopen_if_extended(self) -> None:
        """Reopen a fold whose schedule has grown, or --c would prefer its final checkpoint to every later one."""
        if self.is_ddp:
            distributed.barrier()  # Wait until every rank has loaded the checkpoint.
        if not self.finished and self._writes_checkpoints and self.results.is_trained:
            self.results.reopen()

    @property
    def _writes_checkpoints(self) -> bool:
        return self.local_rank == 0 and not self.disable_checkpointing

    def _run_epoch(self, stop: StopRequest) -> None:
        self.on_epoch_start()
        self.on_train_epoch_start()
        for batch in self._batches(self.dataloader_train, self.num_iterations_per_epoch - len(self._losses), stop):
            self._last_loss = self.train_step(batch)["loss"]
            self._losses.append(self._last_loss)
        self.on_train_epoch_end([{"loss": np.asarray(loss, np.float32)} for loss in self._checked_losses()])
        with torch.no_grad():
            self.on_validation_epoch_start()
            batches = self._batches(self.dataloader_val, self.num_val_iterations_per_epoch, stop)
            self.on_validation_epoch_end([self.validation_step(batch) for batch in batches])
        self._losses = []
        self.on_epoch_end()

    def _batches(self, loader: Iterator[Batch], count: int, stop: StopRequest) -> Iterator[Batch]:
        for _ in range(count):
            signum = stop.received()
            if signum or time.monotonic() - self._saved_at >= self.seconds_between_checkpoints:
                self._save_latest()
            self._exit_if(signum)
            try:
                batch = next(loader)
            except Exception:  # Such as a loader process that was killed. The weights are intact.
                self._save_latest()
                raise
            yield batch

    def on_validation_epoch_end(self, val_outputs: list[JsonObject]) -> None:
        """Also log pseudo precision and recall for the report. Under DDP they cover only the first rank's patches."""
        super().on_validation_epoch_end(val_outputs)
        tp, fp, fn = (np.sum([out[f"{key}_hard"] for out in val_outputs], 0) for key in ("tp", "fp", "fn"))
        with np.errstate(invalid="ignore"):
            for name, errors in (("precision", fp), ("recall", fn)):
                self.print_to_log_file(f"Pseudo {name}", [round(float(value), 4) for value in tp / (tp + errors)])

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        """Export in threads on a CPU. On a GPU they could keep the main thread from launching its kernels."""
        with upstream.thread_pools() if self.device.type == "cpu" else nullcontext():
            super().perform_actual_validation(save_probabilities)

    def _exit_if(self, number: int) -> None:
        if number:
            self.print_to_log_file(f"Stopped by {signal.Signals(number).name}. --c continues from the last checkpoint.")
            raise SystemExit(128 + number)

    def _checked_losses(self) -> list[float]:
        losses = [float(loss) for loss in self._losses]
        last = losses[-NON_FINITE_STEPS:]
        if len(last) == min(NON_FINITE_STEPS, self.num_iterations_per_epoch) and not any(map(math.isfinite, last)):
            raise DivergedError(
                f"Training diverged: the loss was not finite for {len(last)} steps in a row. {RESUME_ADVICE}"
            )
        return losses

    def save_checkpoint(self, filename: str) -> None:
        """Save a checkpoint that counts the current epoch as complete, which it is when nnU-Net calls this."""
        self._save(Path(filename), finished_epochs=self.current_epoch + 1)

    def _save_latest(self) -> None:
        """Save only if the last loss is finite: the scaler keeps the weights finite even through a lasting overflow."""
        if math.isfinite(self._last_loss):
            self._save(self.results.checkpoint(LATEST_CHECKPOINT), finished_epochs=self.current_epoch)
            self._saved_at = time.monotonic()

    def _save(self, path: Path, *, finished_epochs: int) -> None:
        """Write a checkpoint with nnU-Net's entries, which its commands read, and ours under `RESUME_KEY`."""
        if not self._writes_checkpoints:
            return
        checkpoint = {
            "network_weights": self.plain_network.state_dict(),
            "optimizer_state": self.optimizer.state_dict(),
            "grad_scaler_state": self.grad_scaler and self.grad_scaler.state_dict(),
            "logging": {key: values[:finished_epochs] for key, values in self.logger.get_checkpoint().items()},
            **upstream.best_dice_entry(self),
            "current_epoch": finished_epochs,
            "init_args": self.my_init_kwargs,
            "trainer_name": type(self).__name__,
            "inference_allowed_mirroring_axes": self.inference_allowed_mirroring_axes,
            RESUME_KEY: self.resume_state(),
        }
        write_checkpoint(path, checkpoint)

    def resume_state(self) -> JsonObject:
        return {"losses": self._checked_losses(), "random": random_state(self.device)}

    def load_checkpoint(self, filename: str) -> None:
        super().load_checkpoint(filename)
        # nnU-Net keeps none of the dictionary. Mapping the file again reads only our small entry.
        mapped = torch.load(filename, map_location="cpu", weights_only=False, mmap=True)
        resumed = copy.deepcopy(mapped.get(RESUME_KEY, {}))  # Release the file, which is soon replaced.
        self._resumed, self._losses = resumed, resumed.get("losses", [])


def write_checkpoint(path: Path, checkpoint: JsonObject) -> None:
    if not torch.stack([weight.isfinite().all() for weight in checkpoint["network_weights"].values()]).all():
        raise DivergedError(f"Training diverged: the weights are no longer finite. {RESUME_ADVICE}")
    try:
        with atomic_file(path) as partial, partial.open("wb") as file:
            torch.save(checkpoint, file)
    except (OSError, RuntimeError) as error:  # torch wraps the file's OSError in an error about its own archive.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise MMSCAError(f"Could not write {path}; the disk may be full ({cause}). {RESUME_ADVICE}") from error


def random_state(device: torch.device) -> JsonObject:
    """Return the random generators' states, in types that `torch.load(weights_only=True)` accepts."""
    name, keys, *rest = np.random.get_state()
    on_device = {} if device.type == "cpu" else {device.type: torch.get_device_module(device).get_rng_state(device)}
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        "cpu": torch.get_rng_state(),
    } | on_device


def restore_random_state(state: JsonObject, device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"].cpu())
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type].cpu(), device)


class StopRequest:
    """A context in which SIGINT and SIGTERM are only recorded. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.signal = 0
        self._noted_at = 0.0
        # On gloo, so that asking the other ranks does not wait for the GPU.
        self._ranks: Any = distributed.new_group(backend="gloo") if distributed.is_initialized() else None

    def __enter__(self) -> StopRequest:
        numbers = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        self._previous = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if not self.signal:
            self.signal, self._noted_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._noted_at > REPEATED_SIGINT_SECONDS:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def received(self) -> int:
        """Return the signal that any rank has received, or 0. Under DDP, all ranks must stop after the same step."""
        if self._ranks is None:
            return self.signal
        number = torch.tensor(self.signal)
        distributed.all_reduce(number, distributed.ReduceOp.MAX, self._ranks)
        return int(number)


@contextmanager
def block_signals() -> Iterator[None]:
    """Block SIGINT and SIGTERM. Processes started meanwhile survive a signal to the job: the caller must end them."""
    if sys.platform == "win32":
        yield
        return
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def follow_planned_schedule(trainer: nnUNetTrainer) -> None:
    """Give any nnU-Net trainer the schedule in its configuration. Call this before it is initialised.

    A trainer such as `nnUNetTrainer_100epochs` keeps what it has set itself.
    """
    configuration = trainer.configuration_manager.configuration
    planned = vars(Schedule.from_plans(configuration).for_trainer(trainer))
    overrides = {
        key: value for key in planned if (value := getattr(trainer, key)) not in (getattr(Schedule, key), planned[key])
    }
    require_one_schedule(type(trainer).__name__, overrides, configuration)
    for name, value in (planned | overrides).items():
        setattr(trainer, name, value)
