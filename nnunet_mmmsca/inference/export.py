"""`mmsca export`: a model as one zip file that can be shared, without anything that names a case or a machine."""

import io
import json
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch

from nnunet_mmmsca.brats.dataset_json import declared_values
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.inference.model import TrainedModel
from nnunet_mmmsca.inference.onnx_graph import onnx_model
from nnunet_mmmsca.nnunet.folders import FINAL_CHECKPOINT, FoldName, ModelFolder
from nnunet_mmmsca.nnunet.loading import read_checkpoint
from nnunet_mmmsca.postprocessing.thresholds import Thresholds
from nnunet_mmmsca.utils.files import atomic_file
from nnunet_mmmsca.utils.machine import describe_software
from nnunet_mmmsca.utils.tables import escape_markdown, format_number, format_shape, markdown_table

_DATASET_KEYS = (
    *("channel_names", "labels", "regions_class_order", "file_ending", "overwrite_image_reader_writer"),
    *("numTraining", "description", "synthetic"),
)


def export(
    model: Path,
    output: Path,
    *,
    folds: Sequence[FoldName] | None = None,
    checkpoint: str = FINAL_CHECKPOINT,
    onnx: bool = False,
) -> Path:
    """Write a zip file that `mmsca predict` and `nnUNetv2_install_pretrained_model_from_zip` read."""
    if output.suffix != ".zip" or output.exists():
        raise MMSCAError(f"The output is a .zip file that does not exist yet, not {output}.")
    loaded = TrainedModel.load(ModelFolder.open(model).path, folds=folds, checkpoint=checkpoint)
    stored = read_checkpoint(loaded.folder.fold(loaded.folds[0]).checkpoint(checkpoint))
    configuration, trainer = stored["init_args"]["configuration"], stored["trainer_name"]
    target = ModelFolder.named(Path(loaded.plans.dataset_name), trainer, loaded.plans.plans_name, configuration)
    dataset = {key: loaded.dataset[key] for key in _DATASET_KEYS if key in loaded.dataset}
    files = {
        target.plans_file: json.dumps(loaded.folder.plans, indent=4).encode(),
        target.dataset_file: json.dumps(dataset, indent=4).encode(),
        target.path / "MODEL_CARD.md": _model_card(loaded, target.name).encode(),
    }
    for fold, network in zip(loaded.folds, loaded.networks, strict=True):
        content = {
            "network_weights": network.state_dict(),
            "init_args": {"configuration": configuration},
            "trainer_name": trainer,
            "inference_allowed_mirroring_axes": loaded.mirror_axes or None,
        }
        torch.save(content, buffer := io.BytesIO())
        files[target.fold(fold).checkpoint()] = buffer.getvalue()
    if onnx:
        files[target.path / "model.onnx"] = onnx_model(loaded)
    output.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(output) as partial, zipfile.ZipFile(partial, "w") as archive:
        for path, data in files.items():
            archive.writestr(path.as_posix(), data)
    return output


def _model_card(model: TrainedModel, name: str) -> str:
    dataset, configuration = model.dataset, model.configuration
    steps = {record.schedule.steps for fold in model.folds if (record := model.folder.fold(fold).record())}
    facts = {
        "Training data": dataset.get("description") or model.plans.dataset_name,
        "Cases, with those for validation": str(dataset.get("numTraining", "Not recorded")),
        "Scheduled training steps": " or ".join(f"{count:,}" for count in sorted(steps)) or "Not recorded",
        "Channels, in order": ", ".join(model.channels),
        "Channels needed": "Any one or more" if model.is_robust else "All",
        "Labels": json.dumps(dataset["labels"]),
        "Voxel (mm)": format_shape(configuration.spacing),
        "Patch": format_shape(configuration.patch_size),
        "Post-processing in mmsca predict": str(model.thresholds or Thresholds()),
        "Exported with": describe_software("nnunet-mmmsca", "nnunetv2", "torch"),
    }
    names = {frozenset(values): label for label, values in declared_values(dataset["labels"]).items()}
    scores = {fold: summary for fold in model.folds if fold != "all" and (summary := model.folder.fold(fold).summary())}
    rows = [
        [
            str(fold),
            names.get(frozenset(map(int, re.findall(r"\d+", key))), key),
            str(len(summary["metric_per_case"])),
            format_number(means["Dice"], 3),
        ]
        for fold, summary in scores.items()
        for key, means in summary["mean"].items()
    ]
    prepared = " Scans must be prepared as the training data was." + (
        " BraTS's are skull-stripped and aligned." if model.is_brats else ""
    )
    paragraphs = [
        f"# {escape_markdown(name)}",
        f"For research only. It is not a medical device.{prepared}",
        "Install nnunet-mmmsca, and give it the zip file: `mmsca predict SCANS -m FILE.zip -o masks`.",
        markdown_table(["Subject", "Record"], [list(fact) for fact in facts.items()], 2),
        "## Cross-validation",
        "Each fold's mean Dice on the cases that it did not train on, as nnU-Net computed it."
        if rows
        else "None was recorded.",
        *([markdown_table(["Fold", "Region", "Cases", "Dice"], rows, 2)] if rows else []),
    ]
    return "\n\n".join(paragraphs) + "\n"
