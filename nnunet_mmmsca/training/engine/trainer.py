"""The base class of all our trainers but `StockTrainer`."""

import itertools
import math
import secrets
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
import torch
from batchgeneratorsv2.transforms.base.basic_transform import BasicTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetBaseDataset
from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import Tensor, distributed, nn

from nnunet_mmmsca.brats.patients import take_share
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.network.plan import UNetPlan
from nnunet_mmmsca.nnunet.config import RunConfig
from nnunet_mmmsca.nnunet.folders import BEST_CHECKPOINT
from nnunet_mmmsca.nnunet.loading import read_checkpoint
from nnunet_mmmsca.training import upstream
from nnunet_mmmsca.training.devices import autocast, fastest_dtype, in_fastest_layout, why_not_compile
from nnunet_mmmsca.training.engine.augmentation import with_transforms
from nnunet_mmmsca.training.engine.layers import use_faster_layers
from nnunet_mmmsca.training.engine.loader import BatchMaker, CaseStore, seed_generators, stream_batches
from nnunet_mmmsca.training.engine.optimizers import MuonWithAdamW, make_adam, use_fused_step, warmup_poly_lr
from nnunet_mmmsca.training.resumable import Batch, ResumableTrainer
from nnunet_mmmsca.training.tracking import RarelyPlottingLogger
from nnunet_mmmsca.utils.files import JsonObject
from nnunet_mmmsca.utils.memory import GIB, cache_budget, keep_freed_memory

MAX_GRADIENT_NORM = 12  # As in nnUNetTrainer.train_step.
SET_ASIDE_EPOCHS = 4  # The final loss is taken over the validation batches of this many epochs.


@dataclass(frozen=True)
class NetworkSpec:
    """The arguments from which nnU-Net has a trainer build its network."""

    configuration: ConfigurationManager
    in_channels: int
    out_channels: int
    deep_supervision: bool

    @property
    def plan(self) -> UNetPlan:
        return UNetPlan.from_architecture(self.configuration.configuration["architecture"])


class EngineTrainer(upstream.EngineHooks, ResumableTrainer):
    """nnU-Net's recipe with patches made on the training device, a step that never waits for it, and early stopping.

    A subclass declares its network in `build_network`, its loss in `build_loss`, its augmentation in
    `extra_augmentations` or `adapt_transforms`, and the rest of its recipe in the class attributes.

    Example:
        class AdamWTrainer(EngineTrainer):
            defaults = RunConfig(optimizer="adamw", initial_lr=1e-3)
    """

    defaults = RunConfig()  # For the settings that the plans leave open.
    deep_supervision = True

    @classmethod
    def build_network(cls, spec: NetworkSpec) -> nn.Module:
        """Return the network. By default it is the one that nnU-Net planned."""
        return nnUNetTrainer.build_network_architecture(
            None, spec.configuration, spec.in_channels, spec.out_channels, spec.deep_supervision
        )

    def build_loss(self) -> nn.Module:
        """Return the loss, which is called with the network's output and the target. By default it is nnU-Net's."""
        return upstream.nnunet_loss(self)

    def adapt_transforms(self, pipeline: ComposeTransforms) -> ComposeTransforms:
        """Return nnU-Net's training or validation pipeline, with any transforms added, changed or left out."""
        return pipeline

    def extra_augmentations(self) -> Sequence[BasicTransform]:
        """Return transforms of batchgeneratorsv2 to apply to each training patch, after nnU-Net's own."""
        return ()

    def oversampled_labels(self) -> Sequence[int]:
        """Return the labels to centre foreground patches on, if not those that nnU-Net's preprocessing chose."""
        return ()

    @classmethod
    def build_network_architecture(
        cls,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        supervised = enable_deep_supervision and cls.deep_supervision
        return cls.build_network(
            NetworkSpec(configuration_manager, num_input_channels, num_output_channels, supervised)
        )

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        if self.deep_supervision:
            super().set_deep_supervision_enabled(enabled)

    def initialize(self) -> None:
        if self.config.set_aside and (reason := self._why_stock_loader()):
            raise MMSCAError(f"Setting patients aside needs the engine's loader, which does not cover {reason}.")
        if self.extra_augmentations() and (reason := self._why_stock_loader()):
            raise MMSCAError(f"extra_augmentations needs the engine's loader, which does not cover {reason}.")
        self.enable_deep_supervision: bool = self.enable_deep_supervision and self.deep_supervision
        self._fresh_seed = secrets.randbits(63) if self.config.seed is None else self.config.seed
        seed_generators(*self._seed_key(0))
        if self.device.type == "cpu":
            planned, dtype = self.configuration_manager, fastest_dtype(self.device)
            keep_freed_memory(planned.batch_size, planned.patch_size, bytes_per_value=dtype.itemsize)
        self.logger.local_logger = RarelyPlottingLogger()
        self.compiled, self._steps = self._can_compile(), 0
        super().initialize()
        use_faster_layers(self.network, self.device)

    @classmethod
    def config_from_plans(cls, configuration: JsonObject) -> RunConfig:
        return RunConfig.from_plans(configuration).with_defaults(cls.defaults)

    @property
    def seed(self) -> int:
        return (self._resumed or {}).get("seed", self._fresh_seed)

    def _seed_key(self, stream: int) -> tuple[int, ...]:
        return self.seed, 0 if self.fold == "all" else self.fold + 1, self.local_rank, stream

    def resume_state(self) -> JsonObject:
        pending = [each.grad for each in self.network.parameters()] if self._steps % self._steps_per_update else []
        return super().resume_state() | {"seed": self.seed, "gradients": pending}

    @property
    def _steps_per_update(self) -> int:
        return math.ceil((self.config.patches_per_update or 1) / self.configuration_manager.batch_size)

    @property
    def patches_per_update(self) -> int:
        """The batch size after accumulation. nnU-Net saves it in debug.json, where a report reads it."""
        return self._steps_per_update * self.configuration_manager.batch_size

    def _can_compile(self) -> bool:
        if not upstream.wants_compile(self):
            return False
        if reason := why_not_compile(self.device):
            self.print_to_log_file(f"Training without torch.compile, which does not work here. {reason}")
        return reason is None

    def training_loss(self) -> nn.Module:
        loss = Float32Loss(self.build_loss())
        return cast(nn.Module, torch.compile(loss)) if self.compiled else loss

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, PolyLRScheduler]:
        self.initial_lr: float = self.config.initial_lr or self.initial_lr
        if (kind := self.config.optimizer or "sgd") == "muon":
            muon = MuonWithAdamW(self.network, rate=self.initial_lr)
            return muon, PolyLRScheduler(muon, self.initial_lr, self.num_epochs)
        if kind != "sgd":
            adam = make_adam(kind, self.network.parameters(), rate=self.initial_lr, decay=self.weight_decay)
            return adam, PolyLRScheduler(adam, self.initial_lr, self.num_epochs)
        optimizer, scheduler = super().configure_optimizers()
        use_fused_step(optimizer)
        return optimizer, scheduler

    def load_checkpoint(self, filename: str) -> None:
        super().load_checkpoint(filename)
        if isinstance(self.optimizer, torch.optim.SGD):  # The checkpoint brings its own optimiser options.
            use_fused_step(self.optimizer)
        self._steps = self.current_epoch * self.num_iterations_per_epoch + len(self._losses)
        for parameter, gradient in zip(
            self.network.parameters(), (self._resumed or {}).get("gradients", ()), strict=False
        ):
            parameter.grad = None if gradient is None else gradient.to(self.device)

    def get_dataloaders(self) -> tuple[Iterator[Batch], Iterator[Batch]]:
        if reason := self._why_stock_loader():
            self.print_to_log_file(f"Using nnU-Net's own data loader: the engine's does not cover {reason}.")
            return super().get_dataloaders()
        store = self._case_store()
        self._makers = [BatchMaker(stock, store, self.device) for stock in self.stock_loaders()]
        self.augmentations = self._describe_augmentations()  # nnU-Net saves it in debug.json, for the report.
        starts = (self._steps, self.current_epoch * self.num_val_iterations_per_epoch)
        train, validation = (
            stream_batches(maker, seed=self._seed_key(stream), start=start)
            for stream, maker, start in zip((1, 2), self._makers, starts, strict=True)
        )
        return train, validation

    def _describe_augmentations(self) -> str:
        hooks = (
            "adapt_transforms",
            "extra_augmentations",
            "configure_rotation_dummyDA_mirroring_and_inital_patch_size",
        )
        unchanged = all(getattr(type(self), hook) is getattr(EngineTrainer, hook) for hook in hooks)
        return ("nnU-Net's: " if unchanged else "") + self._makers[0].augmentation.describe()

    def fixed_batches(self, *, training: bool) -> Generator[Batch, None, None]:
        """Return a stream of batches that is the same in every run of this fold."""
        return stream_batches(self._makers[0 if training else 1], seed=(0,), start=0)

    def _why_stock_loader(self) -> str | None:
        hooks = ("get_training_transforms", "get_validation_transforms")
        if self.is_cascaded:
            return "the second stage of a cascade"
        if any(getattr(self, hook) is not getattr(nnUNetTrainer, hook) for hook in hooks):
            return "a trainer with transforms of its own"
        return None if self.device.type in ("cpu", "cuda") else f"the {self.device.type} device"

    def stock_loaders(self) -> list[nnUNetDataLoader]:
        """Return nnU-Net's training and validation loaders, which the engine follows. They start no process."""
        configuration, labels = self.configuration_manager, self.label_manager
        rotation, thick_slices, initial_patch, mirror_axes = (
            self.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        )
        patch, scales = configuration.patch_size, upstream.deep_supervision_scales(self)
        targets = {
            "regions": labels.foreground_regions if labels.has_regions else None,
            "ignore_label": labels.ignore_label,
        }
        pipelines = (
            with_transforms(
                self.get_training_transforms(
                    patch, rotation, scales, mirror_axes, thick_slices, configuration.use_mask_for_norm, **targets
                ),
                self.extra_augmentations(),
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
        budget = cache_budget(on_cpu=on_cpu, ranks=distributed.get_world_size() if self.is_ddp else 1)
        self.print_to_log_file(f"Augmenting on {self.device} with seed {self.seed}. Cache: {budget / GIB:.1f} GiB.")
        unbounded = "NoNormalization" in self.configuration_manager.normalization_schemes  # float16 ends at 65,504.
        cases = self.dataset_class(self.preprocessed_dataset_folder)
        dtype = torch.float32 if unbounded else torch.float16
        return CaseStore(cases, budget=budget, dtype=dtype, pinned=not on_cpu, oversampled=self.oversampled_labels())

    def train_step(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Take one step. The loss stays on the device, and is read at the end of the epoch."""
        batch = self._on_device(batch)
        if self._steps % self._steps_per_update == 0:
            self.optimizer.zero_grad(set_to_none=True)
        if isinstance(self.optimizer, MuonWithAdamW):
            steps = self.num_epochs * self.num_iterations_per_epoch
            self.optimizer.param_groups[0]["lr"] = warmup_poly_lr(self.initial_lr, step=self._steps, steps=steps)
        scaler = self.grad_scaler or torch.GradScaler("cpu", enabled=False)

        def forward_and_backward() -> Tensor:
            with autocast(self.device):
                loss = self.loss(self.network(batch["data"]), batch["target"])
            scaler.scale(loss / self._steps_per_update).backward()
            return loss

        loss = self._compiled_if_possible(forward_and_backward)
        self._steps += 1
        if self._steps % self._steps_per_update == 0:
            scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.network.parameters(), MAX_GRADIENT_NORM)
            scaler.step(self.optimizer)
            scaler.update()
        return {"loss": loss.detach()}

    def validation_step(self, batch: Batch) -> JsonObject:
        with autocast(self.device):
            return self._compiled_if_possible(partial(super().validation_step, self._on_device(batch)))

    def _compiled_if_possible[Result](self, step: Callable[[], Result]) -> Result:
        """Take a step. If the network or the loss does not compile, take it again, and go on without the compiler."""
        try:
            return step()
        except upstream.CompileError as error:
            cause = str(error).strip().splitlines()[0]
        self.print_to_log_file(f"Training without torch.compile, which fails on this network. {cause}")
        self.compiled = False
        torch.compiler.set_stance("force_eager")
        return step()

    def _on_device(self, batch: Batch) -> Batch:
        """Move a batch to the device, which only those of nnU-Net's loader need, and to the fastest layout."""
        batch = to_device(batch, self.device)
        return batch | {"data": in_fastest_layout(batch["data"], compiled=self.compiled)}

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        """Run nnU-Net's sliding window in the precision and layout of training. On a GPU it does so by itself."""
        if self.device.type != "cpu":
            with upstream.batched_mirroring():
                return super().perform_actual_validation(save_probabilities)
        with (
            self.network.register_forward_pre_hook(lambda _, x: in_fastest_layout(x[0], compiled=False)),
            self.network.register_forward_hook(lambda _, __, logits: logits.float()),
            autocast(self.device),
            upstream.batched_mirroring(),
        ):
            return super().perform_actual_validation(save_probabilities)

    def get_tr_and_val_datasets(self) -> tuple[nnUNetBaseDataset, ...]:
        """Return the datasets. With `set_aside`, those patients validate, so the fold's own cases stay unseen."""
        training, validation = super().get_tr_and_val_datasets()
        if not self.config.set_aside:
            return training, validation
        self._set_aside, kept = take_share(training.identifiers, self.dataset_json, self.config.set_aside)
        previous = self.folder_with_segs_from_previous_stage
        return tuple(
            self.dataset_class(self.preprocessed_dataset_folder, cases, previous) for cases in (kept, self._set_aside)
        )

    @property
    def finished(self) -> bool:
        return super().finished or self._stopped_early

    @property
    def _stopped_early(self) -> bool:
        """Whether patience has run out. It is read from the checkpointed log, so a resumed run agrees."""
        dice = np.nan_to_num(self.logger.get_checkpoint()["ema_fg_dice"][: self.current_epoch], nan=-1)
        return bool(self.config.patience and len(dice) and len(dice) - 1 - dice.argmax() >= self.config.patience)

    def on_train_end(self) -> None:
        if self._stopped_early and self.current_epoch < self.num_epochs:
            self.print_to_log_file(f"Stopping early after {self.current_epoch} epochs, with the best epoch's weights.")
            if not self.disable_checkpointing:
                best = read_checkpoint(self.results.checkpoint(BEST_CHECKPOINT))
                self.plain_network.load_state_dict(best["network_weights"])
        if self.config.set_aside:
            self._record_set_aside_loss()
        self.logger.local_logger.plotted_at = None
        if self.local_rank == 0:
            self.logger.plot_progress_png(self.output_folder)
        super().on_train_end()
        self._makers = []  # They hold the cache.

    @torch.no_grad()
    def _record_set_aside_loss(self) -> None:
        """Store the loss on the set-aside patients, on the same patches whatever the run's seed and settings."""
        self.network.eval()
        batches = self.fixed_batches(training=False)
        count = SET_ASIDE_EPOCHS * self.num_val_iterations_per_epoch
        loss = np.mean([self.validation_step(batch)["loss"] for batch in itertools.islice(batches, count)])
        upstream.close_loader(batches)
        if self.is_ddp:
            distributed.all_reduce(total := torch.tensor(loss, device=self.device))
            loss = total.item() / distributed.get_world_size()
        if self.local_rank == 0:
            self.results.write_set_aside_loss(float(loss), self._set_aside)


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Move a batch's data and target to the device. With deep supervision the target is a list."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device, non_blocking=True)

    target = batch["target"]
    return {
        "data": move(batch["data"]),
        "target": list(map(move, target)) if isinstance(target, list) else move(target),
    }


class Float32Loss(nn.Module):
    """A wrapper that computes a loss in float32, because sums over a patch need more digits than bfloat16 has."""

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.loss = loss
        if weights := getattr(loss, "weight_factors", None):
            vars(loss)["weight_factors"] = tuple(map(float, weights))  # The compiler cannot branch on NumPy scalars.

    def forward(self, output: Tensor | Sequence[Tensor], target: Tensor | Sequence[Tensor]) -> Tensor:
        return self.loss(output.float() if isinstance(output, Tensor) else [each.float() for each in output], target)
