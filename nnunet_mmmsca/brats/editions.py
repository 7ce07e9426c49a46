"""BraTS's channels, tissues and regions, and one entry for each of its tasks and of the public collections."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum

from nnunet_mmmsca.brats.scoring_rules import GLIOMA_2023, RULES, ScoringRule
from nnunet_mmmsca.errors import MMSCAError

Regions = dict[str, tuple[int, ...]]

CHANNELS = ("T1", "T1ce", "T2", "Flair")  # The names and order in nnU-Net's own BraTS converters.
MASK_SUFFIX = "seg"
BRATS_SHAPE = (240, 240, 155)
DECATHLON_CHANNELS = ("Flair", "T1", "T1ce", "T2")
SUBSETS = {
    " ".join(kept): kept for size in range(1, len(CHANNELS) + 1) for kept in itertools.combinations(CHANNELS, size)
}


class Tissue(IntEnum):
    """What a label can mean. The first values are those of nnU-Net's own converters, which swap BraTS's 1 and 2."""

    BACKGROUND = 0
    OEDEMA = 1
    NECROSIS = 2  # Or non-enhancing core.
    ENHANCING = 3
    CAVITY = 4  # Left by a resection. It is no part of the tumour.
    CYST = 5  # Part of the core. Labels without it count it as necrosis.


REGIONS: Regions = {
    "WT": (Tissue.OEDEMA, Tissue.NECROSIS, Tissue.ENHANCING, Tissue.CYST),
    "TC": (Tissue.NECROSIS, Tissue.ENHANCING, Tissue.CYST),
    "ET": (Tissue.ENHANCING,),
}
EXTRA_REGIONS: Regions = {"RC": (Tissue.CAVITY,), "CC": (Tissue.CYST,)}  # Only some editions have these.
TISSUES: Regions = {"NCR": (Tissue.NECROSIS,), "ED": (Tissue.OEDEMA,)}
ALL_REGIONS = REGIONS | EXTRA_REGIONS | TISSUES


def regions_of(tissues: Collection[int]) -> Regions:
    """Return the regions of labels that have these tissues. Oedema, necrosis and enhancing tumour are implied."""
    present = {*tissues, Tissue.OEDEMA, Tissue.NECROSIS, Tissue.ENHANCING}
    regions = {name: tuple(each for each in parts if each in present) for name, parts in ALL_REGIONS.items()}
    return {name: parts for name, parts in regions.items() if parts}


BRATS_REGIONS = regions_of(())


def values_by_tissue(labels: Mapping[int, int]) -> list[int]:
    """Return the value that `labels` give each `Tissue`. Without their own, a cyst is necrosis and a cavity is 0."""
    value_of = {tissue: value for value, tissue in sorted(labels.items(), reverse=True)}
    return [value_of.get(each, value_of.get(Tissue.NECROSIS, 0) if each is Tissue.CYST else 0) for each in Tissue]


@dataclass(frozen=True, kw_only=True)
class Edition:
    """One year of a BraTS task, or a public collection.

    Attributes:
        prefix: What its cases' names start with. `rest` is a pattern for what follows.
        visit: A pattern for the ending in which the names of one patient's scans differ.
        suffixes: The files' endings, in the order of `channels`.
        masks: The mask's endings, the preferred one first.
        paths: Files that it names by their path within a case's folder, with the channel or "seg" that each is.
        own_regions: Its regions, if its labels are not BraTS's tissues. Such scans are read as they are.
        tumour: Its kind of tumour, or None for several kinds.
        removable_mm3: The most that post-processing may remove. The 2023 winners removed no larger component.
    """

    name: str
    prefix: str
    rest: str = ".*"
    visit: str = ""
    separator: str = "_"
    channels: tuple[str, ...] = CHANNELS
    suffixes: tuple[str, ...] = ("t1", "t1ce", "t2", "flair")
    masks: tuple[str, ...] = (MASK_SUFFIX,)
    paths: Mapping[str, str] = field(default_factory=dict)
    labels: Mapping[int, int]
    own_regions: Regions | None = None
    rule: ScoringRule = GLIOMA_2023
    tumour: str | None = "glioma"
    may_have_skull: bool = False
    removable_mm3: float = 250

    @property
    def year(self) -> str:
        return self.name[:4] if self.name[:4].isdecimal() else ""

    @property
    def task(self) -> str:
        return self.name.removeprefix(self.year).lstrip("-")

    @property
    def regions(self) -> Regions:
        return regions_of(self.labels.values()) if self.own_regions is None else self.own_regions

    def file_name(self, case: str, suffix: str) -> str:
        return f"{case}{self.separator}{suffix}.nii.gz"


_SHARED = {0: Tissue.BACKGROUND, 1: Tissue.NECROSIS, 2: Tissue.OEDEMA}
LABELS_UNTIL_2021, _FROM_2023 = _SHARED | {4: Tissue.ENHANCING}, _SHARED | {3: Tissue.ENHANCING}
_WITH_CAVITY = _FROM_2023 | {4: Tissue.CAVITY}
_WITH_CYST = {0: Tissue.BACKGROUND, 1: Tissue.ENHANCING, 2: Tissue.NECROSIS, 3: Tissue.CYST, 4: Tissue.OEDEMA}

_early = functools.partial(Edition, labels=LABELS_UNTIL_2021)
_late = functools.partial(
    Edition, labels=_FROM_2023, visit=r"(?<=\d{5})-\d{3}", separator="-", suffixes=("t1n", "t1c", "t2w", "t2f")
)

GLIOMA = _late(name="2023-GLI", prefix="BraTS-GLI-", rest=r"(?!\d{5}-1\d\d$).*")
POST_TREATMENT = _late(name="2024-GLI", prefix="BraTS-GLI-", labels=_WITH_CAVITY, rule=RULES["2024-GLI"])
_SSA = _late(name="2023-SSA", prefix="BraTS-SSA-")
_MEN = _late(name="2023-MEN", prefix="BraTS-MEN-", rest="(?!RT-).*", tumour="meningioma", rule=RULES["2023-MEN"])
METASTASES = _late(name="2023-MET", prefix="BraTS-MET-", tumour="metastases", rule=RULES["2023-MET"], removable_mm3=2)
_PED = _late(name="2023-PED", prefix="BraTS-PED-", tumour="paediatric tumours")
PAEDIATRIC = replace(_PED, name="2024-PED", labels=_WITH_CYST, rule=RULES["2024-PED"], may_have_skull=True)
_GOAT = _late(name="2024-GoAT", prefix="BraTS-GoAT-", tumour=None)
_RADIOTHERAPY = _late(
    name="2024-MEN-RT",
    prefix="BraTS-MEN-RT-",
    visit=r"(?<=\d{4})-\d",
    channels=("T1ce",),
    suffixes=("t1c",),
    masks=("gtv",),
    labels={0: 0, 1: 1},
    own_regions={"GTV": (1,)},
    rule=RULES["2024-MEN-RT"],
    tumour="meningioma before radiotherapy",
)
DECATHLON = Edition(
    name="Decathlon",
    prefix="BRATS_",
    rest=r"\d{3}",
    suffixes=(),
    labels={0: Tissue.BACKGROUND, 1: Tissue.OEDEMA, 2: Tissue.NECROSIS, 3: Tissue.ENHANCING},
)
_ATLAS = "DeepBraTumIA-segmentation/atlas"

EDITIONS = (  # Oldest first. Within a year, glioma is first.
    _early(
        name="TCGA",
        prefix="TCGA-",
        rest=r"\w\w-\w{4}(_\d{4}\.\d\d\.\d\d)?",
        visit="_.*",
        suffixes=("t1", "t1Gd", "t2", "flair"),
        masks=("GlistrBoost_ManuallyCorrected", "GlistrBoost"),
    ),
    DECATHLON,
    _early(name="2017", prefix="Brats17_"),
    _early(name="2018", prefix="Brats18_"),
    _early(name="2019", prefix="BraTS19_"),
    _early(name="2020", prefix="BraTS20_"),
    _early(name="2021", prefix="BraTS2021_"),
    _early(name="FeTS2022", prefix="FeTS2022_"),
    _early(
        name="UCSF-PDGM",
        prefix="UCSF-PDGM-",
        rest=r"\d{1,4}(_FU\d+d)?",
        visit="_FU.*",
        suffixes=("T1", "T1c", "T2", "FLAIR"),
        masks=("tumor_segmentation",),
    ),
    _early(
        name="UPENN-GBM",
        prefix="UPENN-GBM-",
        rest=r"\d{5}(_\d\d)?",
        visit=r"_\d\d",
        suffixes=("T1", "T1GD", "T2", "FLAIR"),
        masks=("segm",),
    ),
    Edition(
        name="LUMIERE",
        prefix="Patient-",
        rest=r"\d{3}_week-\d{3}(-\d)?",
        visit="_week.*",
        masks=("seg_mask",),
        paths={
            f"{_ATLAS}/segmentation/seg_mask": MASK_SUFFIX,
            **{
                f"{_ATLAS}/skull_strip/{name}_skull_strip": channel
                for name, channel in zip(("t1", "ct1", "t2", "flair"), CHANNELS, strict=True)
            },
        },
        labels={0: Tissue.BACKGROUND, 1: Tissue.ENHANCING, 2: Tissue.NECROSIS, 3: Tissue.OEDEMA},
    ),
    GLIOMA,
    _SSA,
    _MEN,
    METASTASES,
    _PED,
    POST_TREATMENT,
    replace(_SSA, name="2024-SSA", rule=RULES["2024-SSA"]),
    replace(METASTASES, name="2024-MET", rule=RULES["2024-MET"]),
    PAEDIATRIC,
    _RADIOTHERAPY,
    _GOAT,
    replace(GLIOMA, name="2025-GLI-PRE", rule=RULES["2024-GLI"]),
    replace(POST_TREATMENT, name="2025-GLI"),
    replace(_SSA, name="2025-SSA", rule=RULES["2024-SSA"]),
    replace(_MEN, name="2025-MEN", rule=RULES["2024-MEN"]),
    replace(METASTASES, name="2025-MET", labels=_WITH_CAVITY, rule=RULES["2026-MET"]),
    replace(PAEDIATRIC, name="2025-PED"),
    replace(_RADIOTHERAPY, name="2025-MEN-RT"),
    replace(METASTASES, name="2026-MET", labels=_WITH_CAVITY, rule=RULES["2026-MET"]),
    replace(PAEDIATRIC, name="2026-PED", rule=RULES["2026"]),
    replace(_GOAT, name="2026-GoAT", rule=RULES["2026"]),
)
# For the masks of a model whose labels are no edition's. A dataset.json beside them says what they mean.
OWN_LABELS = Edition(name="dataset.json", prefix="", labels={}, own_regions={}, tumour=None)

_PATTERNS = [re.compile(edition.prefix + edition.rest, re.IGNORECASE) for edition in EDITIONS]


@functools.lru_cache(maxsize=2**16)
def editions_of(case: str) -> tuple[Edition, ...]:
    """Return the editions that name their cases like this one, oldest first."""
    return tuple(edition for edition, pattern in zip(EDITIONS, _PATTERNS, strict=True) if pattern.fullmatch(case))


def edition_of(case: str) -> Edition | None:
    return next(iter(editions_of(case)), None)


def editions_named(name: str) -> tuple[Edition, ...]:
    """Return the editions with this full name, year or task: `2023-MEN`, `2024`, `men`."""
    return tuple(e for e in EDITIONS if name and str(name).upper() in (e.name.upper(), e.year, e.task.upper()))


def edition_named(name: str) -> Edition | None:
    return next(iter(editions_named(name)), None)


def require_editions(name: str) -> tuple[Edition, ...]:
    if editions := editions_named(name):
        return editions
    raise MMSCAError(f"--edition is a year, a task or one of {edition_names(EDITIONS)}, not {name!r}.")


def choose_editions(name: str, named: Sequence[Edition], *, case: str) -> tuple[Edition, ...]:
    """Return what `--edition` means for a case whose name fits the editions `named`.

    It may state the labels of another year or collection, but not those of another kind of tumour.
    """
    wanted = require_editions(name)
    if fitting := tuple(edition for edition in wanted if edition in named):
        return fitting
    if named and (named[0].tumour or wanted[0].tumour) != (wanted[0].tumour or named[0].tumour):
        raise MMSCAError(
            f"--edition {name} is for {wanted[0].tumour}, but {case} is named as a case of {named[0].tumour}. "
            f"Give one of {edition_names(named)}, or leave the flag out."
        )
    return wanted[:1]


def edition_to_write(
    tissues: Collection[int],
    named: Sequence[Edition],
    *,
    wanted: str | None,
    trained_on: Sequence[Edition],
    case: str,
    may_drop: bool = False,
) -> Edition:
    """Choose the labels for the mask of a model with these `tissues`, among the editions that the case's name fits.

    An edition that lacks one of the tissues is chosen only if it is `wanted`, or with `may_drop`.
    """
    options = choose_editions(wanted, named, case=case) if wanted else named or (GLIOMA, POST_TREATMENT, PAEDIATRIC)
    if options[0].own_regions:
        raise MMSCAError(f"{options[0].name} has the label {', '.join(options[0].regions)}, which the model lacks.")
    fitting = [edition for edition in options if set(tissues) <= set(edition.labels.values())]
    if not fitting and not (wanted or may_drop):
        lost = " and ".join(Tissue(each).name.lower() for each in set(tissues) - set(options[0].labels.values()))
        raise MMSCAError(
            f"The model segments the {lost}, for which {options[0].name} has no label. "
            f"Give an --edition that has one, or --edition {options[0].name} to do without it."
        )
    first, *others = fitting or options
    renumbered = [other for other in others if not other.labels.items() >= first.labels.items()]
    if renumbered and (named or wanted) and first not in trained_on:
        raise MMSCAError(
            f"{first.name} and {renumbered[0].name} name their cases alike, but number their labels differently. "
            "Say which to write with --edition."
        )
    return first


def editions_mentioned(text: object) -> list[Edition]:
    """Return the editions that a converted dataset's description names."""
    words = re.findall(r"[\w-]+", str(text))
    return [edition for edition in EDITIONS if edition.name in words]


def edition_names(editions: Sequence[Edition]) -> str:
    return ", ".join(edition.name for edition in editions)


def rule_named(name: str, *, task: str = "GLI") -> ScoringRule:
    """Return the scoring rule of an edition, or that of a year for `task`. A year without that task gives glioma's."""
    rules = {key.upper(): rule for key, rule in ({e.name: e.rule for e in EDITIONS} | RULES).items()}
    for key in (f"{name}-{task.removesuffix('-PRE')}", str(name), f"{name}-GLI"):
        if key.upper() in rules:
            return rules[key.upper()]
    raise MMSCAError(f"--rule is a year from 2023 to 2026, an edition, or one of {', '.join(RULES)}, not {name!r}.")


def official_name(case: str) -> str:
    """Restore the capitals of a BraTS name that was copied in another letter case."""
    edition = edition_of(case)
    if edition is None or case.startswith(edition.prefix) or not edition.prefix.upper().startswith("BRATS"):
        return case
    rest = case[len(edition.prefix) :].upper()
    for word in ("Training", "Validation", "Testing", "WashU"):
        rest = rest.replace(word.upper(), word)
    return edition.prefix + rest
