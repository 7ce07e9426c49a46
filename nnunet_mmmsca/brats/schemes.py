"""Label schemes: the tissue that each value of a mask, or each output of a network, stands for."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from nnunet_mmmsca.brats.dataset_json import declared_regions, declared_values, tissue_named
from nnunet_mmmsca.brats.editions import (
    BRATS_REGIONS,
    DECATHLON,
    EXTRA_REGIONS,
    REGIONS,
    Edition,
    Regions,
    Tissue,
    regions_of,
)
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.utils.files import JsonObject, read_json

_IGNORED = len(Tissue)
_INNERMOST = {
    "RC": Tissue.CAVITY,
    "WT": Tissue.OEDEMA,
    "TC": Tissue.NECROSIS,
    "ET": Tissue.ENHANCING,
    "CC": Tissue.CYST,
}


@dataclass(frozen=True)
class LabelScheme:
    """A meaning of label values. `labels` maps them to `Tissue` values or, for a non-BraTS dataset, to themselves."""

    name: str
    labels: Mapping[int, int]
    regions: Regions = field(default_factory=BRATS_REGIONS.copy)
    ignored: int | None = None  # nnU-Net's ignore label, after mapping through `labels`.
    # The stored value that each output paints, () for a softmax, or None without a dataset.json.
    regions_class_order: tuple[int, ...] | None = None
    largest_first: tuple[int, ...] = ()  # The order in which those outputs are written over each other.

    @classmethod
    def of_tissues(cls, name: str, labels: Mapping[int, int]) -> LabelScheme:
        return cls(name, labels, regions_of(labels.values()))

    @classmethod
    def of_edition(cls, edition: Edition) -> LabelScheme:
        return cls(
            f"BraTS {edition.name}" if edition.year or edition is DECATHLON else edition.name,
            edition.labels,
            edition.regions,
        )

    @classmethod
    def of_names(cls, name: str, names: Mapping[int, str]) -> LabelScheme:
        """Return the scheme of labels with these names. If one is not a tissue of BraTS, each is its own region."""
        tissues = {value: tissue_named(each) for value, each in names.items() if value}
        if None in tissues.values():
            return cls(name, {value: value for value in (0, *tissues)}, {names[value]: (value,) for value in tissues})
        return cls.of_tissues(name, {0: 0} | {value: int(tissue or 0) for value, tissue in tissues.items()})

    @classmethod
    def of_dataset(cls, dataset: JsonObject) -> LabelScheme:
        """Return the scheme of a dataset's reference masks and of its network's outputs.

        nnU-Net never checks `regions_class_order` against the regions, so what an output paints comes from those.
        """
        declared, name = declared_values(dataset["labels"]), "its dataset.json"
        regions, (ignored,) = declared_regions(dataset["labels"]), declared.get("ignore", (None,))
        labels = {value: value for value in sorted({0}.union(*declared.values()))}
        scheme = cls(name, labels, regions, ignored)
        if regions.keys() >= REGIONS.keys():
            labels = dict.fromkeys(labels, int(Tissue.BACKGROUND))
            for region, tissue in _INNERMOST.items():
                labels |= dict.fromkeys(regions.get(region, ()), int(tissue))
            labels |= {} if ignored is None else {ignored: _IGNORED}
            scheme = replace(cls.of_tissues(name, labels), ignored=None if ignored is None else _IGNORED)
        outputs = _output_regions(declared)
        exclusive = [region.difference(*(inner for inner in outputs if inner < region)) or region for region in outputs]
        return replace(
            scheme,
            regions_class_order=tuple(min(values, key=labels.__getitem__) for values in exclusive),
            largest_first=tuple(sorted(range(len(outputs)), key=lambda index: -len(outputs[index]))),
        )

    @classmethod
    def of_predictions(cls, dataset: JsonObject) -> LabelScheme:
        """Return the scheme of the masks that nnU-Net predicts, which follow `regions_class_order`, right or wrong."""
        scheme = cls.of_dataset(dataset)
        if not scheme.regions_class_order or not scheme.is_brats:
            return scheme
        outputs = _output_regions(declared_values(dataset["labels"]))
        written = tuple(map(int, dataset.get("regions_class_order") or scheme.regions_class_order))
        tissue_of = {
            value: scheme.labels[meant] for value, meant in zip(written, scheme.regions_class_order, strict=True)
        }
        if len(tissue_of) < len(set(scheme.regions_class_order)) or any(
            a < b for a, b in itertools.combinations(outputs, 2)
        ):
            raise MMSCAError(
                f"With the labels {dataset['labels']} and the regions_class_order {list(written)}, nnU-Net paints one "
                "region over another, and its masks have lost that one. mmsca predict writes the complete masks."
            )
        return replace(scheme, labels={**scheme.labels, **tissue_of}, regions_class_order=written)

    @classmethod
    def of_own_values(cls, dataset: JsonObject) -> LabelScheme:
        """Return the scheme in which a dataset's values stay as they are, and its regions keep their names."""
        declared = declared_values(dataset["labels"])
        regions = {name: values for name, values in declared.items() if name not in ("background", "ignore")}
        order = tuple(map(int, dataset.get("regions_class_order") or ()))
        labels = {value: value for value in sorted({0, *order}.union(*regions.values()))}
        return cls("its dataset.json", labels, regions, None, order)

    @property
    def is_brats(self) -> bool:
        return self.regions.keys() >= REGIONS.keys()

    @property
    def is_only_brats(self) -> bool:
        """Whether all tissues are BraTS's. Any other, such as a haemorrhage, would become background."""
        others = self.regions_class_order is not None and any(
            value and not tissue for value, tissue in self.labels.items()
        )
        return self.is_brats and not others

    @property
    def extra_regions(self) -> list[str]:
        """Those of its regions that only some editions have."""
        return [name for name in EXTRA_REGIONS if name in self.regions and self.is_brats]

    def labels_within(self, other: LabelScheme) -> Mapping[int, int]:
        """Return `labels` for a comparison with `other`. If that has no cyst, the cyst counts as necrosis."""
        if "CC" not in self.extra_regions or "CC" in other.regions:
            return self.labels
        return {value: Tissue.NECROSIS if tissue == Tissue.CYST else tissue for value, tissue in self.labels.items()}

    def contradicts(self, other: LabelScheme, *, erasing: bool = False) -> bool:
        """Return whether some value has different meanings in the two schemes.

        With `erasing`, background never conflicts: a label map may drop a tissue, or place one that BraTS lacks.
        """
        if not (self.is_brats and other.is_brats):
            return self.regions != other.regions
        pairs = [(tissue, other.labels[value]) for value, tissue in self.labels.items() if value in other.labels]
        return any(left != right and not (erasing and 0 in (left, right)) for left, right in pairs)

    def describe(self) -> str:
        if not self.is_brats:
            return ", ".join(self.regions)
        foreground = {value: tissue for value, tissue in self.labels.items() if value and tissue != self.ignored}
        return ", ".join(f"{value} {Tissue(tissue).name.lower()}" for value, tissue in sorted(foreground.items()))

    def segment(self, outputs: np.ndarray) -> np.ndarray:
        """Return a map of `Tissue` values, from the probabilities of a network's outputs."""
        if not self.regions_class_order:
            return np.array([self.labels[value] for value in range(len(outputs))], np.uint8)[outputs.argmax(axis=0)]
        tissues = np.zeros_like(outputs[0], np.uint8)
        for index in self.largest_first:
            tissues[outputs[index] > 0.5] = self.labels[self.regions_class_order[index]]
        return tissues

    def tissue_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        """Return the probability of each `Tissue`, from those of a network's outputs."""
        tissues = np.zeros_like(outputs, np.float32, shape=(len(Tissue), *outputs.shape[1:]))
        if not self.regions_class_order:
            for value, output in enumerate(outputs):
                tissues[self.labels[value]] += output
            return tissues
        # Each region is painted over the larger ones, so a voxel keeps a label if no smaller region claims it.
        unclaimed = np.ones_like(tissues[0])
        for index in reversed(self.largest_first):
            tissues[self.labels[self.regions_class_order[index]]] += unclaimed * outputs[index]
            unclaimed *= 1 - outputs[index]
        tissues[Tissue.BACKGROUND] += unclaimed
        return tissues


def _output_regions(declared: Regions) -> list[set[int]]:
    """Return the label values in each output of a region-based model, in nnU-Net's order. A softmax has none."""
    regions = [set(values) for name, values in declared.items() if name != "ignore" and any(values)]
    return regions if any(len(values) > 1 for values in declared.values()) else []


def parse_label_map(text: str) -> LabelScheme:
    """Parse a label map such as `1=necrosis,2=oedema,4=enhancing`."""
    labels: dict[int, int] = {}
    for entry in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,5})\s*[=:]\s*(.+)", entry)
        tissue = tissue_named(match[2]) if match else None
        if match is None or tissue is None or int(match[1]) in labels or (int(match[1]) == 0 and tissue):
            raise MMSCAError(
                f"Cannot use {entry!r} in the label map {text!r}. Name each value once, as in 1=necrosis,2=oedema,"
                "4=enhancing. The other tissues are cavity, cyst and background, and 0 is always background."
            )
        labels[int(match[1])] = int(tissue)
    return LabelScheme.of_tissues("the label map", {0: 0} | labels)


def parse_scheme(name: str, *, predicted: bool) -> LabelScheme:
    """Parse a value of `--reference-labels` or `--prediction-labels` that is not an edition."""
    if name.lower() == "nnunet":
        return LabelScheme("nnU-Net's BraTS scheme", {value: value for value in range(Tissue.CAVITY)})
    if Path(name).is_file():
        return read_scheme(Path(name), predicted=predicted)
    if "=" in name:
        return parse_label_map(name)
    raise MMSCAError(f"A label scheme is an edition such as 2021, nnunet, a label map or a dataset.json, not {name!r}.")


def read_scheme(file: Path, *, predicted: bool = False) -> LabelScheme:
    dataset = read_json(file)
    try:
        return LabelScheme.of_predictions(dataset) if predicted else LabelScheme.of_dataset(dataset)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise MMSCAError(f"{file} does not declare labels as nnU-Net v2 does, as names with their values.") from error
