"""nnU-Net's trainer with a loop that can stop and resume at any step."""

import copy
import math
import multiprocessing
import signal
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from batchgenerators.dataloading.nondet_multi_threaded_augmenter import NonDetMultiThreadedAugmenter
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from nnunet_mmmsca.brats.editions import PATIENTS_KEY
from nnunet_mmmsca.brats.patients import find_leaks
from nnunet_mmmsca.errors import DivergedError, MMSCAError
from nnunet_mmmsca.files import read_json
from nnunet_mmmsca.training.checkpoints import KEPT, random_state, restore_random_state, write_checkpoint
from nnunet_mmmsca.training.patients import take_share
from nnunet_mmmsca.training.schedule import follow_planned_schedule, planned_label_fraction
from nnunet_mmmsca.training.settings import Settings, no_settings_in
from nnunet_mmmsca.training.stopping import StopRequest, sheltering

RESUME_KEY = "mmsca_resume"
NON_FINITE_STEPS = 20  # Fewer in a row can be float16 overflows, whose steps the gradient scaler skips.

Batch = dict[str, Any]


class SafeTrainer(nnUNetTrainer):
    """Reads its schedule from the plans, and never loses a run. Network, loader and arithmetic are nnU-Net's."""

    seconds_between_checkpoints = 300

    def __init__(
        self,
        plans: dict[str, Any],
        configuration: str,
        fold: int,
        dataset_json: dict[str, Any],
        device: torch.device = torch.device("cuda"),  # noqa: B008 (nnU-Net records this exact signature)
    ) -> None:
        super().__init__(plans, configuration, fold, dataset_json, device)
        follow_planned_schedule(self)
        self._label_fraction = planned_label_fraction(self.configuration_manager.configuration)
        self.settings = self.settings_in(self.configuration_manager.configuration)
        self._resumed: dict[str, Any] | None = None  # What the loaded checkpoint holds under RESUME_KEY.
        self._losses: list[Any] = []  # Of the steps taken in the current epoch. They may still be on the device.
        self._last_loss: Any = 0.0
        self._saved_at = time.monotonic()
        self._ends_loaders = False

    @classmethod
    def settings_in(cls, configuration: Mapping[str, Any]) -> Settings:
        return no_settings_in(configuration, trainer=cls.__name__)

    @property
    def finished(self) -> bool:
        return self.current_epoch >= self.num_epochs

    @property
    def plain_network(self) -> Any:
        """Without the wrappers of DDP and the compiler."""
        network = self.network.module if isinstance(self.network, DistributedDataParallel) else self.network
        return getattr(network, "_orig_mod", network)

    def do_split(self) -> tuple[list[str], list[str]]:
        training, validation = super().do_split()
        splits = Path(self.preprocessed_dataset_folder_base, "splits_final.json")
        drawn = self.fold != "all" and self.fold >= len(read_json(splits))
        if drawn and find_leaks([{"train": training, "val": validation}], self.dataset_json.get(PATIENTS_KEY, {})):
            raise MMSCAError(f"{splits} has no fold {self.fold}, and nnU-Net's random one has a patient on both sides.")
        if (share := self._label_fraction) < 1:
            with suppress(MMSCAError):  # The share rounds to all of them.
                training, _ = take_share(training, self.dataset_json, share)
            self.print_to_log_file(f"With {100 * share:g}% of the patients, {len(training)} training cases remain.")
        return training, validation

    def get_dataloaders(self) -> tuple[Any, Any]:
        """A loader process that died of Slurm's SIGTERM could hold a lock, and keep the trainer from saving."""
        with sheltering() if self._ends_loaders else nullcontext():
            return super().get_dataloaders()

    def run_training(self) -> None:
        self._refuse_to_overwrite()
        others, self._ends_loaders = set(multiprocessing.active_children()), True
        with StopRequest() as stop:
            try:
                self._reopen_if_extended()
                self.on_train_start()
                if self._resumed and self.local_rank == 0:
                    restore_random_state(self._resumed["random"], self.device)
                while not self.finished:
                    self._run_epoch(stop)
                self.on_train_end()
                self._exit_if(stop.agreed())
            except OSError as error:
                raise MMSCAError(f"Training stopped: {error}. {KEPT}") from error
            finally:
                close_loader(self.dataloader_train)
                close_loader(self.dataloader_val)
                for process in set(multiprocessing.active_children()) - others:
                    process.kill()  # Of a loader that failed to start. It would outlive Python's SIGTERM at exit.

    def _refuse_to_overwrite(self) -> None:
        if self._resumed is None and (found := sorted(Path(self.output_folder).glob("checkpoint_*.pth"))):
            raise MMSCAError(
                f"{found[0]} exists, and starting again would overwrite it. "
                f"Add --c to continue or --val to validate, or remove {self.output_folder} to start again."
            )

    def _reopen_if_extended(self) -> None:
        """--c prefers a final checkpoint, so after the schedule has grown it would discard every later one."""
        final = Path(self.output_folder, "checkpoint_final.pth")
        if self.is_ddp:
            distributed.barrier()  # Every rank has loaded it.
        if not self.finished and self._writes_checkpoints and final.exists():
            for stale in ("summary.json", "*.npz"):  # A validation without --npz would leave these beside new masks.
                for file in (final.parent / "validation").glob(stale):
                    file.unlink()
            final.replace(final.with_name("checkpoint_latest.pth"))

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
            number = stop.agreed()
            if number or time.monotonic() - self._saved_at >= self.seconds_between_checkpoints:
                self._save_latest()
            self._exit_if(number)
            try:
                batch = next(loader)
            except Exception:  # Such as a loader process that was killed. The weights are sound.
                self._save_latest()
                raise
            yield batch

    def on_validation_epoch_end(self, val_outputs: list[dict[str, Any]]) -> None:
        """Also logs what the report draws over the epochs. Under DDP these are of the first rank's patches."""
        super().on_validation_epoch_end(val_outputs)
        hits, false, missed = (np.sum([out[f"{key}_hard"] for out in val_outputs], 0) for key in ("tp", "fp", "fn"))
        with np.errstate(invalid="ignore"):
            for name, errors in (("precision", false), ("recall", missed)):
                self.print_to_log_file(f"Pseudo {name}", [round(float(value), 4) for value in hits / (hits + errors)])

    def _exit_if(self, number: int) -> None:
        if number:
            self.print_to_log_file(f"Stopped by {signal.Signals(number).name}. --c continues from the last checkpoint.")
            raise SystemExit(128 + number)

    def _checked_losses(self) -> list[float]:
        losses = [float(loss) for loss in self._losses]
        last = losses[-NON_FINITE_STEPS:]
        if len(last) == min(NON_FINITE_STEPS, self.num_iterations_per_epoch) and not any(map(math.isfinite, last)):
            raise DivergedError(f"Training diverged: the loss was not finite for {len(last)} steps in a row. {KEPT}")
        return losses

    def save_checkpoint(self, filename: str) -> None:
        """nnU-Net calls this when the current epoch is complete."""
        self._save(Path(filename), finished_epochs=self.current_epoch + 1)

    def _save_latest(self) -> None:
        """The scaler keeps the weights finite through a lasting overflow, so they alone do not show a good state."""
        if math.isfinite(self._last_loss):
            self._save(Path(self.output_folder, "checkpoint_latest.pth"), finished_epochs=self.current_epoch)
            self._saved_at = time.monotonic()

    def _save(self, path: Path, *, finished_epochs: int) -> None:
        """nnU-Net's own entries, which its commands read, and one of ours."""
        if not self._writes_checkpoints:
            return
        checkpoint = {
            "network_weights": self.plain_network.state_dict(),
            "optimizer_state": self.optimizer.state_dict(),
            "grad_scaler_state": self.grad_scaler and self.grad_scaler.state_dict(),
            "logging": {key: values[:finished_epochs] for key, values in self.logger.get_checkpoint().items()},
            "_best_ema": self._best_ema,
            "current_epoch": finished_epochs,
            "init_args": self.my_init_kwargs,
            "trainer_name": type(self).__name__,
            "inference_allowed_mirroring_axes": self.inference_allowed_mirroring_axes,
            RESUME_KEY: self.resume_state(),
        }
        write_checkpoint(path, checkpoint)

    def resume_state(self) -> dict[str, Any]:
        return {"losses": self._checked_losses(), "random": random_state(self.device)}

    def load_checkpoint(self, filename: str) -> None:
        super().load_checkpoint(filename)
        # nnU-Net keeps none of the dictionary. Mapping the file again reads only our small entry.
        mapped = torch.load(filename, map_location="cpu", weights_only=False, mmap=True)
        resumed = copy.deepcopy(mapped.get(RESUME_KEY, {}))  # Let go of the file, which is soon replaced.
        self._resumed, self._losses = resumed, resumed.get("losses", [])


def close_loader(loader: object) -> None:
    """Ends its processes or threads, and frees its cache."""
    if isinstance(loader, NonDetMultiThreadedAugmenter):
        loader._finish()
    elif isinstance(loader, Generator):
        loader.close()
