"""Computing a model's logits for a preprocessed scan, with nnU-Net's predictor or a faster one."""

import functools
import io
import itertools
import logging
import math
from collections import defaultdict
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
DEFAULT_PASSES = 8  # For each tile.
NNUNET_SIGMA, WIDE_SIGMA = 1 / 8, 1 / 4  # As shares of the patch. With few passes, the wide one averages more tiles.
MAX_PATCHES_IN_ONE_PASS = 3  # By volume. This also bounds the memory, to less than training needed.
CPU_BATCH_VOXELS = 2**18
MAX_BATCH_VOXELS = 2**23  # So that no feature map of up to 255 channels passes the 2³¹ elements that cuDNN takes.
GPU_BYTES_PER_VOXEL = 1200  # About twice what a U-Net of full width needs, to leave room for cuDNN's workspace.
KEPT_VALUES_PER_VOXEL = 400  # A full-width network's memory use on a CPU if freed blocks are kept.
MAX_KEPT_BYTES = 6 * GIB  # So that the whole command stays within 8 GB.

Window = tuple[slice | int, ...]
Pass = tuple[int, tuple[int, ...]]  # A fold, and the axes along which it sees a tile mirrored.


def all_passes(mirror_axes: Sequence[int], folds: int) -> list[Pass]:
    """Return every fold with every mirroring, in an order in which both change from each pass to the next."""
    choices = itertools.product((False, True), repeat=len(mirror_axes))
    flips = [tuple(itertools.compress(mirror_axes, choice)) for choice in choices]
    cycle = math.lcm(folds, len(flips))
    return [((n + n // cycle) % folds, flips[n % len(flips)]) for n in range(folds * len(flips))]


class StockPredictor:
    """nnU-Net's own sliding window, on networks that stay loaded."""

    def __init__(self, model: TrainedModel, *, device: torch.device, mirror: bool) -> None:
        with redirect_stdout(io.StringIO()):
            self._predictor = nnUNetPredictor(TILE_STEP, use_mirroring=mirror, device=device, allow_tqdm=False)
        self._predictor.configuration_manager, self._predictor.label_manager = model.configuration, model.labels
        self._predictor.allowed_mirroring_axes = model.mirror_axes or None
        self._networks = model.networks

    def __call__(self, data: Tensor, fold: int | None = None) -> Tensor:
        """Return the mean logits of all folds, or those of one."""
        networks = self._networks if fold is None else [self._networks[fold]]
        return functools.reduce(torch.add, (self._predict(network, data) for network in networks)) / len(networks)

    def _predict(self, network: nn.Module, data: Tensor) -> Tensor:
        self._predictor.network = network
        try:
            return self._predictor.predict_sliding_window_return_logits(data).cpu()
        except RuntimeError as error:
            if upstream.is_overflow(error):
                raise MMSCAError("The network's outputs are not finite.") from error
            raise


class FastPredictor:
    """nnU-Net's sliding window on batched channels-last tiles.

    Folds, mirrorings and overlapping tiles all average away the same noise. So each tile gets only some `passes`, each
    with another fold and mirroring. None gives it all of them, as in nnU-Net.
    """

    def __init__(
        self,
        model: TrainedModel,
        *,
        device: torch.device,
        mirror: bool,
        one_pass: bool = False,
        passes: int | None = DEFAULT_PASSES,
    ) -> None:
        self._one_pass, self._per_tile, self._sums_device = one_pass, passes, device
        configuration, axes = model.configuration, model.mirror_axes if mirror else ()
        self._device, self._patch = device, tuple(configuration.patch_size)
        self._view_voxels = math.prod(self._patch)  # Of the last tile or whole scan.
        self._heads = model.labels.num_segmentation_heads
        self._passes = all_passes(axes, len(model.networks))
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

    def _count(self, passes: list[Pass]) -> int:
        return min(len(passes), self._per_tile or len(passes))

    def in_one_pass(self, shape: Sequence[int]) -> bool:
        if not self._one_pass or self._tiling is None or len(shape) != len(self._patch):
            return False
        return math.prod(map(max, shape, self._patch)) <= MAX_PATCHES_IN_ONE_PASS * math.prod(self._patch)

    def __call__(self, data: Tensor, fold: int | None = None) -> Tensor:
        """Return the mean logits of all folds, or those of one.

        Out of memory, this halves the batch, then takes tiles in place of one pass, and then sums on the host.
        """
        passes = [each for each in self._passes if fold in (None, each[0])]
        while True:
            try:
                return self._predict(data, passes)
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
    def _predict(self, data: Tensor, passes: list[Pass]) -> Tensor:
        data, inside = pad_nd_image(data.to(self._sums_device), self._patch, "constant", {"value": 0}, True)
        starts = compute_steps_for_sliding_window(data.shape[-len(self._patch) :], self._patch, TILE_STEP)
        run = self._whole if self.in_one_pass(data.shape[1:]) else self._tiled
        return run(data, starts, passes)[(slice(None), *inside[1:])].half().cpu()

    def _whole(self, data: Tensor, starts: list[list[int]], passes: list[Pass]) -> Tensor:
        """Predict in one pass. The two deepest halvings may round, so six stages need a multiple of 8, not 32."""
        multiples = np.prod([[1] * len(self._patch), *self._strides[:-2]], axis=0).tolist()
        data, inside = pad_nd_image(data, None, "constant", {"value": 0}, True, multiples)
        axes = [
            Axis.of(size, [where.start + start for start in offsets], edge)
            for size, where, offsets, edge in zip(data.shape[1:], inside[1:], starts, self._patch, strict=True)
        ]
        logits = self._run(data, [(slice(None),)], axes, passes, weight=data.new_ones(()), count=self._count(passes))
        return logits[(slice(None), *inside[1:])]

    def _tiled(self, data: Tensor, starts: list[list[int]], passes: list[Pass]) -> Tensor:
        slices = [range(data.shape[1])] if len(self._patch) == 2 else []
        spans = [
            [slice(start, start + edge) for start in axis_starts]
            for axis_starts, edge in zip(starts, self._patch, strict=True)
        ]
        windows = list(itertools.product([slice(None)], *slices, *spans))
        axes = [Axis.of(edge, [0], edge) for edge in self._patch]
        count = self._count(passes)
        sigma = WIDE_SIGMA if count < min(len(passes), DEFAULT_PASSES) else NNUNET_SIGMA
        gaussian = compute_gaussian(self._patch, sigma, dtype=torch.float32, device=self._sums_device)
        return self._run(data, windows, axes, passes, weight=gaussian, count=count)

    def _run(
        self,
        data: Tensor,
        windows: list[Window],
        axes: list[Axis],
        passes: list[Pass],
        *,
        weight: Tensor,
        count: int,
    ) -> Tensor:
        """Return the weighted mean of the windows' logits. Each window takes the next `count` of the `passes`."""
        if self._tiling:
            self._tiling.set(axes, self._device)
        views, turns = defaultdict(list), itertools.cycle(passes)
        total, weights = data.new_zeros(self._heads, *data.shape[1:]), torch.zeros_like(data[:1])
        for window in windows:
            weights[window] += weight * count
            for fold, mirrored in itertools.islice(turns, count):
                views[fold].append((window, [axis + 1 for axis in mirrored]))
        self._view_voxels = data[windows[0]][0].numel()
        at_once = max(1, self._batch_voxels // self._view_voxels)
        with (
            self._allocator(at_once * self._view_voxels),
            torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32),
        ):
            for fold, own in views.items():
                for batch in (own[first : first + at_once] for first in range(0, len(own), at_once)):
                    images = torch.stack([data[window].flip(flip) for window, flip in batch])
                    images = images.to(self._device, self._dtype, memory_format=channels_last(images.ndim))
                    for (window, flip), output in zip(batch, self._networks[fold](images), strict=True):
                        total[window].addcmul_(output.to(total).flip(flip), weight)
        return total.div_(weights)

    def _allocator(self, voxels: int) -> AbstractContextManager[None]:
        kept = voxels * KEPT_VALUES_PER_VOXEL * self._dtype.itemsize
        return keeping_freed_memory(kept) if self._device.type == "cpu" and kept <= MAX_KEPT_BYTES else nullcontext()
