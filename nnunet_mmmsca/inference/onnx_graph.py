"""A model as one ONNX graph, which is called once for each tile of a scan."""

import importlib.util
import json
import logging
import warnings

import torch
from nnunetv2.inference.sliding_window_prediction import compute_gaussian
from torch import Tensor, nn

from nnunet_mmmsca.brats.editions import edition_to_write, values_by_tissue
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.inference.logits import all_passes
from nnunet_mmmsca.inference.model import TrainedModel


class TileStep(nn.Module):
    """Normalises a cropped scan, adds one tile's weighted logits to their sum, and returns that and its labels."""

    def __init__(self, model: TrainedModel, values: list[int]) -> None:
        super().__init__()
        self.networks, self.scheme = nn.ModuleList(model.networks), model.scheme
        self.passes = all_passes(model.mirror_axes, len(model.networks))
        self.patch, self.values = tuple(model.configuration.patch_size), values
        self.gaussian = compute_gaussian(self.patch, dtype=torch.float32, device=torch.device("cpu")).clone()

    def forward(self, image: Tensor, start: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
        brain, space = (image != 0).any(dim=0).double(), (1, 2, 3)
        centred = (image - image.double().sum(space, keepdim=True) / brain.sum()) * brain
        tile = (centred / (centred.square().sum(space, keepdim=True) / brain.sum()).sqrt().clamp_min(1e-8)).float()
        for axis, size in enumerate(self.patch):
            tile = tile.index_select(axis + 1, start[axis] + torch.arange(size))
        logits = torch.zeros(())
        for fold, network in enumerate(self.networks):
            mirrorings = [[axis + 1 for axis in flip] for own, flip in self.passes if own == fold]
            outputs = network(torch.stack([tile.flip(axes) if axes else tile for axes in mirrorings]))
            for index, axes in enumerate(mirrorings):
                logits = logits + (outputs[index].flip(axes) if axes else outputs[index])
        logits = logits * self.gaussian
        for axis, size in enumerate(self.patch):  # Back to its place. Voxels outside the tile read an added zero.
            within = torch.arange(image.shape[axis + 1]) - start[axis]
            padded = torch.cat([logits, torch.zeros_like(logits.narrow(axis + 1, 0, 1))], dim=axis + 1)
            logits = padded.index_select(axis + 1, torch.where((within >= 0) & (within < size), within, size))
        total = total + logits
        return total, self._labels(total).to(torch.uint8)

    def _labels(self, total: Tensor) -> Tensor:
        """The sum needs no dividing by the weights: that changes neither a sign nor the largest logit."""
        if not (order := self.scheme.regions_class_order):
            return torch.tensor([self.values[self.scheme.labels[i]] for i in range(len(total))])[total.argmax(dim=0)]
        labels = torch.zeros_like(total[0], dtype=torch.int64)
        for index in self.scheme.largest_first:
            labels = torch.where(total[index] > 0, self.values[self.scheme.labels[order[index]]], labels)
        return labels


def onnx_model(model: TrainedModel) -> bytes:
    """Return the graph. Its metadata has the channels, the voxel size, the patch and the labels' edition."""
    if not importlib.util.find_spec("onnxscript"):
        raise MMSCAError("--onnx needs onnxscript: pip install 'nnunet-mmmsca[onnx]'")
    configuration = model.configuration
    is_plain = len(configuration.patch_size) == 3 and list(model.plans.transpose_forward) == [0, 1, 2]
    is_z_scored = {*configuration.normalization_schemes, *configuration.use_mask_for_norm} == {
        "ZScoreNormalization",
        True,
    }
    if not (model.is_brats and is_plain and is_z_scored):
        raise MMSCAError(
            "--onnx takes a 3D model of BraTS's tissues, whose plans z-score within the brain and transpose no axes."
        )
    edition = edition_to_write(model.tissues, (), wanted=None, trained_on=(), case="")
    step, heads = TileStep(model, values_by_tissue(edition.labels)).eval(), model.labels.num_segmentation_heads
    shape = [size + 3 + axis for axis, size in enumerate(configuration.patch_size)]
    example = torch.rand(len(model.channels), *shape), torch.zeros(3, dtype=torch.int64), torch.zeros(heads, *shape)
    free = dict.fromkeys((1, 2, 3), torch.export.Dim.DYNAMIC)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        program = torch.onnx.export(
            step,
            example,
            input_names=["image", "start", "total"],
            output_names=["new_total", "labels"],
            dynamic_shapes=(free, None, free),
            verbose=False,
        )
    assert program
    graph = program.model_proto
    for part in (*graph.graph.node, *graph.graph.value_info, *graph.graph.initializer, graph.graph):
        part.ClearField("metadata_props")  # The exporter's stack traces hold this machine's paths.
    described = {
        "channels": model.channels,
        "axes": "RAS" if model.reorients else "LPS",
        "spacing": configuration.spacing[::-1],
        "patch": configuration.patch_size,
        "outputs": heads,
        "labels": edition.name,
    }
    graph.metadata_props.add(key="mmsca", value=json.dumps(described))
    return graph.SerializeToString()
