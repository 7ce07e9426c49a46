"""The trainer under all of ours but `StockTrainer`."""

import math
import secrets
import time
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import torch
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.logging.nnunet_logger import LocalLogger
from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import distributed, nn

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.training.engine import arithmetic, memory
from nnunet_mmmsca.training.engine.layers import use_faster_layers
from nnunet_mmmsca.training.engine.loader import BatchMaker, seed_generators, stream_batches
from nnunet_mmmsca.training.engine.optimisers import MuonWithAdamW, fuse, make_adam, warmed_up_rate
from nnunet_mmmsca.training.engine.store import CaseStore
from nnunet_mmmsca.training.safe import Batch, SafeTrainer
from nnunet_mmmsca.training.schedule import planned_seed
from nnunet_mmmsca.training.settings import Settings

MAX_GRADIENT_NORM = 12  # As in nnUNetTrainer.train_step.
SECONDS_BETWEEN_PLOTS = 60


class EngineTrainer(SafeTrainer):
    """nnU-Net's recipe with patches made on the training device, and a step that never waits for it."""

    defaults = Settings()

    def initialize(self) -> None:
        if self.settings.set_aside and (reason := self._why_stock_loader()):
            raise MMSCAError(f"Setting patients aside needs the engine's loader, which does not cover {reason}.")
        planned = planned_seed(self.configuration_manager.configuration)
        self._fresh_seed = secrets.randbits(63) if planned is None else planned
        seed_generators(*self._seed_key(0))
        if self.device.type == "cpu":
            memory.keep_freed_memory(self.configuration_manager, bytes_per_value=2 if arithmetic.has_bfloat16() else 4)
        self.logger.local_logger = _RarelyPlottingLogger()
        self._compiled, self._steps = self._can_compile(), 0
        super().initialize()
        use_faster_layers(self.network, self.device)

    @classmethod
    def settings_in(cls, configuration: Mapping[str, Any]) -> Settings:
        return Settings.from_configuration(configuration).over(cls.defaults)

    @property
    def seed(self) -> int:
        return (self._resumed or {}).get("seed", self._fresh_seed)

    def _seed_key(self, stream: int) -> tuple[int, ...]:
        return self.seed, 0 if self.fold == "all" else self.fold + 1, self.local_rank, stream

    def resume_state(self) -> dict[str, Any]:
        pending = [each.grad for each in self.network.parameters()] if self._steps % self._steps_per_update else []
        return super().resume_state() | {"seed": self.seed, "gradients": pending}

    @property
    def _steps_per_update(self) -> int:
        return math.ceil((self.settings.patches_per_update or 1) / self.configuration_manager.batch_size)

    def _can_compile(self) -> bool:
        if not super()._do_i_compile():
            return False
        if reason := arithmetic.why_not_compile(self.device):
            self.print_to_log_file(f"Training without torch.compile, which does not work here. {reason}")
        return reason is None

    def _do_i_compile(self) -> bool:
        return self._compiled

    def planned_loss(self) -> nn.Module:
        return super()._build_loss()

    def _build_loss(self) -> Any:
        loss = arithmetic.Float32Loss(self.planned_loss())
        return torch.compile(loss) if self._compiled else loss

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, Any]:
        self.initial_lr: float = self.settings.initial_lr or self.initial_lr
        if (kind := self.settings.optimizer or "sgd") == "muon":
            muon = MuonWithAdamW(self.network, rate=self.initial_lr)
            return muon, PolyLRScheduler(muon, self.initial_lr, self.num_epochs)
        if kind != "sgd":
            adam = make_adam(kind, self.network.parameters(), rate=self.initial_lr, decay=self.weight_decay)
            return adam, PolyLRScheduler(adam, self.initial_lr, self.num_epochs)
        optimiser, scheduler = super().configure_optimizers()
        fuse(optimiser)
        return optimiser, scheduler

    def load_checkpoint(self, filename: str) -> None:
        super().load_checkpoint(filename)
        if isinstance(self.optimizer, torch.optim.SGD):  # The checkpoint brings its own optimiser options.
            fuse(self.optimizer)
        self._steps = self.current_epoch * self.num_iterations_per_epoch + len(self._losses)
        for parameter, gradient in zip(
            self.network.parameters(), (self._resumed or {}).get("gradients", ()), strict=False
        ):
            parameter.grad = None if gradient is None else gradient.to(self.device)

    def get_dataloaders(self) -> tuple[Any, Any]:
        if reason := self._why_stock_loader():
            self.print_to_log_file(f"Using nnU-Net's own data loader: the engine's does not cover {reason}.")
            return super().get_dataloaders()
        store = self._case_store()
        self._makers = [BatchMaker(stock, store, self.device) for stock in self.stock_loaders()]
        starts = (self._steps, self.current_epoch * self.num_val_iterations_per_epoch)
        train, validation = (
            stream_batches(maker, seed=self._seed_key(stream), start=start)
            for stream, maker, start in zip((1, 2), self._makers, starts, strict=True)
        )
        return train, validation

    def fixed_batches(self, *, training: bool) -> Generator[Batch, None, None]:
        """The same in every run of this fold."""
        return stream_batches(self._makers[0 if training else 1], seed=(0,), start=0)

    def adapt_transforms(self, pipeline: ComposeTransforms) -> ComposeTransforms:
        """A subclass may leave out or change some of nnU-Net's."""
        return pipeline

    def oversampled_labels(self) -> Sequence[int]:
        """Those to centre foreground patches on, if not what nnU-Net's preprocessing chose."""
        return ()

    def _why_stock_loader(self) -> str | None:
        hooks = ("get_training_transforms", "get_validation_transforms")
        if self.is_cascaded:
            return "the second stage of a cascade"
        if any(getattr(self, hook) is not getattr(nnUNetTrainer, hook) for hook in hooks):
            return "a trainer with transforms of its own"
        return None if self.device.type in ("cpu", "cuda") else f"the {self.device.type} device"

    def stock_loaders(self) -> list[nnUNetDataLoader]:
        """nnU-Net's loaders for training and validation, which the engine follows. They start no process."""
        configuration, labels = self.configuration_manager, self.label_manager
        rotation, thick_slices, initial_patch, mirror_axes = (
            self.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        )
        patch, scales = configuration.patch_size, self._get_deep_supervision_scales()
        targets = {
            "regions": labels.foreground_regions if labels.has_regions else None,
            "ignore_label": labels.ignore_label,
        }
        pipelines = (
            self.get_training_transforms(
                patch, rotation, scales, mirror_axes, thick_slices, configuration.use_mask_for_norm, **targets
            ),
            self.get_validation_transforms(scales, **targets),
        )
        return [
            nnUNetDataLoader(
                cases,
                self.batch_size,
                box,
                patch,
                labels,
                self.oversample_foreground_percent,
                probabilistic_oversampling=self.probabilistic_oversampling,
                transforms=self.adapt_transforms(pipeline),
            )
            for cases, box, pipeline in zip(
                self.get_tr_and_val_datasets(), (initial_patch, patch), pipelines, strict=True
            )
        ]

    def _case_store(self) -> CaseStore:
        on_cpu = self.device.type == "cpu"
        budget = memory.cache_budget(on_cpu=on_cpu, ranks=distributed.get_world_size() if self.is_ddp else 1)
        self.print_to_log_file(
            f"Augmenting on {self.device} with seed {self.seed}. Cache: {budget / memory.GIB:.1f} GiB."
        )
        unbounded = "NoNormalization" in self.configuration_manager.normalization_schemes  # float16 ends at 65,504.
        cases = self.dataset_class(self.preprocessed_dataset_folder)
        dtype = torch.float32 if unbounded else torch.float16
        return CaseStore(cases, budget=budget, dtype=dtype, pinned=not on_cpu, oversampled=self.oversampled_labels())

    def train_step(self, batch: Batch) -> dict[str, torch.Tensor]:
        """The loss stays on the device, and is read at the end of the epoch."""
        batch = self._prepared(batch)
        if self._steps % self._steps_per_update == 0:
            self.optimizer.zero_grad(set_to_none=True)
        if isinstance(self.optimizer, MuonWithAdamW):
            steps = self.num_epochs * self.num_iterations_per_epoch
            self.optimizer.param_groups[0]["lr"] = warmed_up_rate(self.initial_lr, step=self._steps, steps=steps)
        with arithmetic.autocast(self.device):
            loss = self.loss(self.network(batch["data"]), batch["target"])
        scaler = self.grad_scaler or torch.GradScaler("cpu", enabled=False)
        scaler.scale(loss / self._steps_per_update).backward()
        self._steps += 1
        if self._steps % self._steps_per_update == 0:
            scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.network.parameters(), MAX_GRADIENT_NORM)
            scaler.step(self.optimizer)
            scaler.update()
        return {"loss": loss.detach()}

    def validation_step(self, batch: Batch) -> dict[str, Any]:
        with arithmetic.autocast(self.device):
            return super().validation_step(self._prepared(batch))

    def _prepared(self, batch: Batch) -> Batch:
        """Only batches from nnU-Net's own loader are not on the device already."""
        batch = to_device(batch, self.device)
        return batch | {"data": arithmetic.in_fastest_layout(batch["data"], compiled=self._compiled)}

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        """nnU-Net's sliding window, in the precision and layout of training. On a GPU it sees to that itself."""
        if self.device.type != "cpu":
            return super().perform_actual_validation(save_probabilities)
        with (
            self.network.register_forward_pre_hook(lambda _, x: arithmetic.in_fastest_layout(x[0], compiled=False)),
            self.network.register_forward_hook(lambda _, __, logits: logits.float()),
            arithmetic.autocast(self.device),
        ):
            return super().perform_actual_validation(save_probabilities)

    def on_train_end(self) -> None:
        self.logger.local_logger.plotted_at = None
        if self.local_rank == 0:
            self.logger.plot_progress_png(self.output_folder)
        super().on_train_end()
        self._makers = []  # They hold the cache.


def to_device(batch: Batch, device: torch.device) -> Batch:
    """With deep supervision the target is a list."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device, non_blocking=True)

    target = batch["target"]
    return {
        "data": move(batch["data"]),
        "target": list(map(move, target)) if isinstance(target, list) else move(target),
    }


class _RarelyPlottingLogger(LocalLogger):
    """Drawing `progress.png` takes long enough to matter when an epoch takes seconds."""

    plotted_at: float | None = None

    def plot_progress_png(self, output_folder: str) -> None:
        if self.plotted_at is None or time.monotonic() - self.plotted_at >= SECONDS_BETWEEN_PLOTS:
            super().plot_progress_png(output_folder)
            self.plotted_at = time.monotonic()
