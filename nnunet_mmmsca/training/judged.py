"""Judging a training on patients from its own training cases, so that the fold's validation cases stay unseen."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import distributed

from nnunet_mmmsca.files import write_json
from nnunet_mmmsca.training.engine.trainer import EngineTrainer
from nnunet_mmmsca.training.patients import take_share
from nnunet_mmmsca.training.safe import close_loader
from nnunet_mmmsca.training.settings import SET_ASIDE_FILE
from nnunet_mmmsca.training.trust import read_checkpoint

JUDGING_EPOCHS = 4  # The final loss is taken over the validation batches of this many epochs.


class JudgedTrainer(EngineTrainer):
    """With `set_aside`, each epoch is validated on those patients. With `patience`, they can also end the training."""

    def get_tr_and_val_datasets(self) -> tuple[Any, Any]:
        training, validation = super().get_tr_and_val_datasets()
        if not self.settings.set_aside:
            return training, validation
        self._set_aside, kept = take_share(training.identifiers, self.dataset_json, self.settings.set_aside)
        previous = self.folder_with_segs_from_previous_stage
        return tuple(
            self.dataset_class(self.preprocessed_dataset_folder, cases, previous) for cases in (kept, self._set_aside)
        )

    @property
    def finished(self) -> bool:
        return super().finished or self._stopped_early

    @property
    def _stopped_early(self) -> bool:
        """From the log, which a checkpoint holds, so that a resumed run comes to the same answer."""
        dice = np.nan_to_num(self.logger.get_checkpoint()["ema_fg_dice"][: self.current_epoch], nan=-1)
        return bool(self.settings.patience and len(dice) and len(dice) - 1 - dice.argmax() >= self.settings.patience)

    def on_train_end(self) -> None:
        best = Path(self.output_folder, "checkpoint_best.pth")
        if self._stopped_early and self.current_epoch < self.num_epochs:
            self.print_to_log_file(f"Stopping early after {self.current_epoch} epochs, with the best epoch's weights.")
            if not self.disable_checkpointing:
                self.plain_network.load_state_dict(read_checkpoint(best)["network_weights"])
        if self.settings.set_aside:
            self._record_loss()
        super().on_train_end()

    @torch.no_grad()
    def _record_loss(self) -> None:
        """On the same patches for every run of the fold, whatever its seed and settings."""
        self.network.eval()
        batches = self.fixed_batches(training=False)
        count = JUDGING_EPOCHS * self.num_val_iterations_per_epoch
        loss = np.mean([self.validation_step(batch)["loss"] for batch in itertools.islice(batches, count)])
        close_loader(batches)
        if self.is_ddp:
            distributed.all_reduce(total := torch.tensor(loss, device=self.device))
            loss = total.item() / distributed.get_world_size()
        if self.local_rank == 0:
            write_json(Path(self.output_folder, SET_ASIDE_FILE), {"loss": float(loss), "cases": self._set_aside})
