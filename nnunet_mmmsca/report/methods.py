"""The report's methods paragraph, from what the runs recorded. What they did not record is left out."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from nnunet_mmmsca.report.comparison import Comparison
from nnunet_mmmsca.scoring.cross_validation import CrossValidation
from nnunet_mmmsca.utils.tables import format_shape

_NETWORKS = {
    "PlainConvUNet": "nnU-Net's U-Net",
    "ResidualEncoderUNet": "nnU-Net's U-Net with a residual encoder",
    "MMSCAUNet": "MM-MSCA-AF",
    "PaperUNet": "MM-MSCA-AF with its paper's preprocessing",
}
_VARIANTS = {
    "MMSCATrainer_noMSCA": "The network had no multi-scale context modules",
    "MMSCATrainer_noGAF": "The network had concatenated skips in place of gated fusion",
    "MMSCATrainer_noMSCA_noGAF": "The network had the modality stems, but neither multi-scale context nor gated fusion",
    "MMSCATrainer_robust": "Sequences were dropped at random in training, and the stem of an absent sequence read the "
    "others through a second set of filters",
}
_SIZES = {"patch_size": "the patch size", "spacing": "the voxel size", "architecture": "the network's size"}
_LOSSES = {
    "DC_and_BCE_loss": "the sum of the soft Dice and binary cross-entropy losses",
    "DC_and_CE_loss": "the sum of the soft Dice and cross-entropy losses",
    "WeightedCrossEntropy": "class-weighted cross-entropy",
}
_WRAPPERS = ("OptimizedModule", "DistributedDataParallel", "Float32Loss", "DeepSupervisionWrapper")


@dataclass(frozen=True)
class Sentence:
    text: str  # Without its full stop.
    citations: tuple[str, ...] = ()  # Keys in references.bib.


def describe_methods(comparison: Comparison) -> Iterator[Sentence]:
    yield from _data(comparison)
    yield Sentence("Preprocessing and the networks' sizes were planned by nnU-Net", ("isensee2021nnunet",))
    if changed := [
        word for key, word in _SIZES.items() if any(each.folder.overrides(key) for each in comparison.models)
    ]:
        yield Sentence(f"We then changed these in the plans: {', '.join(changed)}")
    for name, repeats in comparison.repeats.items():
        if repeats[0].folder.is_ensemble:
            yield Sentence(f"{name} averaged the models' probabilities")
        else:
            yield from _training(repeats[0], seeds=len(repeats))
    runs = [fold for repeats in comparison.repeats.values() for model in repeats for fold in model.fold_folders]
    for key, verb in (("hardware", "ran on"), ("software", "used")):
        recorded = {setup[key] for fold in runs for setup in fold.setups()}
        if key == "hardware" and not recorded:
            recorded = {record.hardware for model in comparison.models for record in model.records} - {""}
        if recorded:
            yield Sentence(f"Training {verb} {' or '.join(sorted(recorded))}")
    rules = " and ".join(rule.name for rule in comparison.rules)
    yield Sentence(
        "Each case was segmented by the fold that had not trained on it, and scored without post-processing, by the "
        f"rule of BraTS {rules}. The primary measure was its mean Dice over {', '.join(comparison.mean_regions)}"
    )
    if comparison.gains and any(
        differences[-1].low < differences[-1].high for differences in comparison.differences.values()
    ):
        seeded = any(len(repeats) > 1 for repeats in comparison.repeats.values())
        variance = "between seeds and between patients" if seeded else "between the folds' mean differences"
        corrected = (
            f", Bonferroni-corrected for {len(comparison.gains)} comparisons" if len(comparison.gains) > 1 else ""
        )
        yield Sentence(
            f"Differences from {comparison.names[0]} have paired 95% t-intervals, from the variance {variance}"
            + corrected
        )


def _data(comparison: Comparison) -> Iterator[Sentence]:
    baseline, cases = comparison.baseline, comparison.cases
    dataset, editions = baseline.folder.dataset, sorted(cases["edition"].dropna().unique())
    kind = "synthetic phantoms" if dataset.get("synthetic") else f"scans of {cases['patient'].nunique()} patients"
    origin = f" ({', '.join(editions)})" if editions else ""
    channels = ", ".join(dataset.get("channel_names", {}).values())
    is_challenge = any(name[:4].isdecimal() for name in editions)
    yield Sentence(
        f"We evaluated on {len(cases)} {kind} from {baseline.folder.plans['dataset_name']}{origin}, with the channels "
        f"{channels}",
        ("menze2015brats", "bakas2017advancing", "bakas2018identifying") if is_challenge else (),
    )
    total = f" of {len(baseline.splits)}" if baseline.splits else ""
    yield Sentence(f"All models shared {len(comparison.folds)}{total} cross-validation folds")


def _training(model: CrossValidation, *, seeds: int) -> Iterator[Sentence]:
    recipe = model.records[0].recipe if model.records else {}
    network, optimizer = recipe.get("network", ""), recipe.get("optimizer", "").partition(" ")[0]
    if network in _WRAPPERS or not network:
        network = f"the network of {model.folder.trainer}"
    patch, spacing = (format_shape(model.folder.setting(key) or []) for key in ("patch_size", "spacing"))
    parts = [f"{model.name} used {_NETWORKS.get(network, network)}"]
    parts += [f"on patches of {patch} voxels at {spacing} mm"] if patch and spacing else []
    accumulated = recipe.get("patches_per_update") or model.folder.setting("patches_per_update")
    if batch := accumulated or recipe.get("batch_size"):
        parts.append(f"in batches of {batch}")
    yield Sentence(" ".join(parts), ("aslam2025mmmsca",) if network in ("MMSCAUNet", "PaperUNet") else ())
    if variant := _VARIANTS.get(model.folder.trainer):
        yield Sentence(variant)
    schedules = " or ".join(
        sorted(
            f"{s.num_epochs} epoch{'s' if s.num_epochs > 1 else ''} of {s.num_iterations_per_epoch} steps"
            for s in model.schedules
        )
    )
    parts = ["It was trained", f"{seeds} times for each fold" if seeds > 1 else "once for each fold"]
    parts += [f"for {schedules}"] if schedules else []
    parts += [f"on {model.label_fraction:.0%} of the training patients"] if model.label_fraction < 1 else []
    parts += ["after self-supervised pre-training"] if model.folder.setting("pretrained") else []
    if optimizer:
        momentum = re.search(r"momentum: ([\d.]+)", recipe["optimizer"])
        settings = f"initial learning rate {recipe.get('initial_lr')}" + (
            f", momentum {momentum[1]}" if momentum else ""
        )
        parts.append(f"with {optimizer.replace('MuonWithAdamW', 'Muon and AdamW')} ({settings})")
    yield Sentence(" ".join(parts), ("jordan2024muon",) if "Muon" in optimizer else ())
    if losses := [name for name in re.findall(r"(\w+)\(", recipe.get("loss", "")) if name not in _WRAPPERS]:
        supervised = ", with deep supervision" if "DeepSupervisionWrapper" in recipe["loss"] else ""
        yield Sentence(f"Its loss was {_LOSSES.get(losses[0], losses[0])}{supervised}")
    if augmentations := recipe.get("augmentations"):
        yield Sentence(f"Its augmentations were {augmentations}")
    elif model.folder.trainer in ("nnUNetTrainer", "StockTrainer"):
        yield Sentence("Its augmentations were nnU-Net's")
