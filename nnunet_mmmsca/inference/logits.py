"""Computing each fold's logits for a preprocessed scan, with nnU-Net's predictor or a faster one."""

import io
import itertools
import logging
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout

import numpy as np
import torch
from acvl_utils.cropping_and_padding.padding import pad_nd_image
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.inference.sliding_window_prediction import compute_gaussian, compute_steps_for_sliding_window
from torch import Tensor, nn

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.inference.model import TrainedModel
from nnunet_mmmsca.inference.one_pass import Axis, Tiling, takes_any_size, wrap_for_one_pass
from nnunet_mmmsca.training import upstream
from nnunet_mmmsca.training.devices import fastest_dtype
from nnunet_mmmsca.training.engine.layers import channels_last, use_faster_layers
from nnunet_mmmsca.utils.memory import GIB, keeping_freed_memory

log = logging.getLogger(__name__)

TILE_STEP = 0.5  # nnU-Net's.
MAX_PATCHES_IN_ONE_PASS = 3  # By volume. This also bounds the memory, to less than training needed.
CPU_BATCH_VOXELS = 2**18
MAX_BATCH_VOXELS = 2**23  # So that no feature map of up to 255 channels passes the 2³¹ elements that cuDNN takes.
GPU_BYTES_PER_VOXEL = 1200  # About twice what a U-Net of full width needs, to leave room for cuDNN's workspace.
KEPT_VALUES_PER_VOXEL = 400  # A full-width network's memory use on a CPU if freed blocks are kept.
MAX_KEPT_BYTES = 6 * GIB  # So that the whole command stays within 8 GB.

Window = tuple[slice | int, ...]
Flip = tuple[int, ...]


def deal_mirrorings(axes: Sequence[int], folds: int, *, exhaustive: bool = False) -> list[list[Flip]]:
    """Return each fold's mirrorings. Folds and mirrorings average away the same noise, so each is used about once."""
    flips = [flip for count in range(len(axes) + 1) for flip in itertools.combinations(axes, count)]
    if exhaustive:
        return [flips] * folds
    return [flips[fold % len(flips) :: folds] for fold in range(folds)]


class StockPredictor:
    """nnU-Net's own sliding window, on networks that stay loaded."""

    def __init__(self, model: TrainedModel, *, device: torch.device, mirror: bool) -> None:
        with redirect_stdout(io.StringIO()):
            self._predictor = nnUNetPredictor(TILE_STEP, use_mirroring=mirror, device=device, allow_tqdm=False)
        self._predictor.configuration_manager, self._predictor.label_manager = model.configuration, model.labels
        self._predictor.allowed_mirroring_axes = model.mirror_axes or None
        self._networks = model.networks

    def __call__(self, data: Tensor) -> list[Tensor]:
        return [self._predict(network, data) for network in self._networks]

    def _predict(self, network: nn.Module, data: Tensor) -> Tensor:
        self._predictor.network = network
        try:
            return self._predictor.predict_sliding_window_return_logits(data).cpu()
        except RuntimeError as error:
            if upstream.is_overflow(error):
                raise MMSCAError("The network's outputs are not finite.") from error
            raise


class FastPredictor:
    """A predictor that takes one pass if the patch covers much of the scan, else batched channels-last tiles."""

    def __init__(
        self,
        model: TrainedModel,
        *,
        device: torch.device,
        mirror: bool,
        one_pass: bool = True,
        exhaustive: bool = False,
    ) -> None:
        self._one_pass, self._sums_device = one_pass, device
        configuration, axes = model.configuration, model.mirror_axes if mirror else ()
        self._device, self._patch = device, tuple(configuration.patch_size)
        self._view_voxels = math.prod(self._patch)  # Of the last tile or whole scan.
        self._heads = model.labels.num_segmentation_heads
        self._flips = deal_mirrorings(axes, len(model.networks), exhaustive=exhaustive)
        self._strides, self._networks = configuration.pool_op_kernel_sizes, model.networks
        self._tiling = Tiling(self._strides) if takes_any_size(model.networks[0]) else None
        self._dtype = fastest_dtype(device)
        for network in self._networks:
            self._make_fast(network)
        self._batch_voxels = CPU_BATCH_VOXELS
        if device.type == "cuda":
            self._batch_voxels = min(MAX_BATCH_VOXELS, torch.cuda.mem_get_info(device)[0] // GPU_BYTES_PER_VOXEL)

    def _make_fast(self, network: nn.Module) -> None:
        if self._tiling:
            wrap_for_one_pass(network, self._tiling)
        use_faster_layers(network.to(self._device), self._device)
        for layer in network.modules():
            if isinstance(layer, upstream.ConvNd):
                layer.to(self._dtype, memory_format=channels_last(layer.weight.ndim))  # type: ignore[call-overload]

    def in_one_pass(self, shape: Sequence[int]) -> bool:
        if not self._one_pass or self._tiling is None or len(shape) != len(self._patch):
            return False
        return math.prod(map(max, shape, self._patch)) <= MAX_PATCHES_IN_ONE_PASS * math.prod(self._patch)

    def __call__(self, data: Tensor) -> list[Tensor]:
        """Return each fold's logits. Out of memory, halve the batch, then take tiles, then sum on the host."""
        while True:
            try:
                return self._predict(data)
            except torch.OutOfMemoryError:
                if self._batch_voxels >= 2 * self._view_voxels:
                    self._batch_voxels //= 2
                elif self.in_one_pass(data.shape[1:]):
                    log.warning("The device has too little memory for the whole scan, and takes tiles from now on.")
                    self._one_pass = False
                elif self._sums_device.type != "cpu":
                    self._sums_device = torch.device("cpu")
                else:
                    raise

    @torch.inference_mode()
    def _predict(self, data: Tensor) -> list[Tensor]:
        data, inside = pad_nd_image(data.to(self._sums_device), self._patch, "constant", {"value": 0}, True)
        shape = data.shape[-len(self._patch) :]
        starts = compute_steps_for_sliding_window(shape, self._patch, TILE_STEP)
        logits = self._whole(data, starts) if self.in_one_pass(data.shape[1:]) else self._tiled(data, starts)
        return [each[(slice(None), *inside[1:])].half().cpu() for each in logits]

    def _whole(self, data: Tensor, starts: list[list[int]]) -> list[Tensor]:
        """Predict in one pass. The two deepest halvings may round, so six stages need a multiple of 8, not 32."""
        multiples = np.prod([[1] * len(self._patch), *self._strides[:-2]], axis=0).tolist()
        data, inside = pad_nd_image(data, None, "constant", {"value": 0}, True, multiples)
        axes = [
            Axis.of(size, [where.start + start for start in offsets], edge)
            for size, where, offsets, edge in zip(data.shape[1:], inside[1:], starts, self._patch, strict=True)
        ]
        logits = self._run(data, [(slice(None),)], axes, weight=data.new_ones(()))
        return [each[(slice(None), *inside[1:])] for each in logits]

    def _tiled(self, data: Tensor, starts: list[list[int]]) -> list[Tensor]:
        slices = [range(data.shape[1])] if len(self._patch) == 2 else []
        spans = [
            [slice(start, start + edge) for start in axis_starts]
            for axis_starts, edge in zip(starts, self._patch, strict=True)
        ]
        windows = list(itertools.product([slice(None)], *slices, *spans))
        gaussian = compute_gaussian(self._patch, dtype=torch.float32, device=self._sums_device)
        return self._run(data, windows, [Axis.of(edge, [0], edge) for edge in self._patch], weight=gaussian)

    def _run(self, data: Tensor, windows: list[Window], axes: list[Axis], *, weight: Tensor) -> list[Tensor]:
        """Return each fold's mean logits over the windows and its mirrorings."""
        if self._tiling:
            self._tiling.set(axes, self._device)
        self._view_voxels = data[windows[0]][0].numel()
        at_once = max(1, self._batch_voxels // self._view_voxels)
        totals, weights = data.new_zeros(len(self._networks), self._heads, *data.shape[1:]), torch.zeros_like(data[:1])
        with (
            self._allocator(at_once * self._view_voxels),
            torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32),
        ):
            for network, flips, total in zip(self._networks, self._flips, totals, strict=True):
                views = [(window, [axis + 1 for axis in flip]) for window in windows for flip in flips]
                for first in range(0, len(views), at_once):
                    batch = views[first : first + at_once]
                    images = torch.stack([data[window].flip(flip) for window, flip in batch])
                    images = images.to(self._device, self._dtype, memory_format=channels_last(images.ndim))
                    for (window, flip), output in zip(batch, network(images), strict=True):
                        total[window].addcmul_(output.to(total).flip(flip), weight)
        for window in windows:
            weights[window] += weight
        return [total.div_(weights * len(flips)) for total, flips in zip(totals, self._flips, strict=True)]

    def _allocator(self, voxels: int) -> AbstractContextManager[None]:
        kept = voxels * KEPT_VALUES_PER_VOXEL * self._dtype.itemsize
        return keeping_freed_memory(kept) if self._device.type == "cpu" and kept <= MAX_KEPT_BYTES else nullcontext()
