"""Recognising a glioma scan that was processed anew for BraTS 2021, which no mapping of names covers."""

from collections.abc import Iterable, Mapping

import numpy as np

from nnunet_mmmsca.brats.cases import Case
from nnunet_mmmsca.brats.editions import CHANNELS
from nnunet_mmmsca.brats.volumes import RAS, Scan

BLOCKS = 16  # Along each axis of the brain's bounding box.
SAME_SCAN = 0.9  # A correlation.
_ERAS = dict.fromkeys(("2017", "2018", "2019", "2020", "Decathlon"), "early") | dict.fromkeys(
    ("2021", "2023-GLI"), "late"
)


def era_of(case: Case) -> str | None:
    return _ERAS.get(case.edition.name) if case.edition else None


def spans_eras(cases: Iterable[Case]) -> bool:
    return {era_of(case) for case in cases} >= {"early", "late"}


def asymmetry(scan: Scan) -> np.ndarray:
    """A coarse picture of how left differs from right. All brains look alike, but not in that.

    It has a row of length 1 for each sequence, and zeros for an absent one.
    """
    volumes = {channel: volume.oriented_like(RAS).voxels for channel, volume in scan.items()}
    brain = next(iter(volumes.values())) != 0
    inside = [np.flatnonzero(brain.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
    edges = [np.linspace(where[0], where[-1] + 1, BLOCKS + 1) for where in inside]
    # Each block's share of each slice.
    x, y, z = (
        np.diff(np.clip(edge[:, None] - np.arange(size), 0, 1), axis=0).astype(np.float32)
        for edge, size in zip(edges, brain.shape, strict=True)
    )
    rows = np.zeros((len(CHANNELS), BLOCKS**3 // 2), np.float16)
    for channel, voxels in volumes.items():
        centred = (voxels - voxels[::2, ::2, ::2][brain[::2, ::2, ::2]].mean(dtype=np.float32)) * brain
        blocks = np.einsum("ax,by,cz,xyz->abc", x, y, z, centred, optimize=True)
        half = (blocks - blocks[::-1])[: BLOCKS // 2].ravel()
        rows[CHANNELS.index(channel)] = half / (np.linalg.norm(half) or 1)
    return rows


def lookalikes(cases: Mapping[str, Case], pictures: Mapping[str, np.ndarray | None]) -> list[tuple[str, str]]:
    """Each early case with the late one that is most like it, if that is like enough. A mirror image counts."""
    early, late = (
        [key for key, picture in pictures.items() if picture is not None and era_of(cases[key]) == era]
        for era in ("early", "late")
    )
    if not early or not late:
        return []
    first, second = (np.array([pictures[key] for key in keys], np.float32) for keys in (early, late))
    shared = np.inner(*(each.any(axis=2).astype(np.float32) for each in (first, second)))
    likeness = np.abs(np.tensordot(first, second, ([1, 2], [1, 2]))) / shared.clip(min=1)
    return [(key, late[row.argmax()]) for key, row in zip(early, likeness, strict=True) if row.max() >= SAME_SCAN]
