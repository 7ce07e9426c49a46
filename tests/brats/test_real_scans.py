"""The checks that rest on thresholds, on real scans. With -s they print the figures in results/."""

import itertools
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from nnunet_mmmsca.brats.cases import find_labelled
from nnunet_mmmsca.brats.checks import MISALIGNED, require_prepared
from nnunet_mmmsca.brats.editions import CHANNELS
from nnunet_mmmsca.brats.options import ConversionOptions
from nnunet_mmmsca.brats.patients import SAME_SCAN_CORRELATION, asymmetry_map
from nnunet_mmmsca.brats.scans import check_scan, read_labelled, read_scan
from nnunet_mmmsca.brats.sources import read_source
from nnunet_mmmsca.brats.volumes import RAS
from nnunet_mmmsca.errors import MMSCAError

from helpers import REAL_DATA, rewrite
from unprepared import BACKGROUNDS, depth_from, moved, with_skull

pytestmark = [pytest.mark.real_cases, pytest.mark.skipif(not REAL_DATA.exists(), reason="needs the real cases")]


@pytest.fixture(scope="module")
def cases():
    sources = [read_source(REAL_DATA / name) for name in ("brats-2mm", "brats-1mm")]
    return [case for source in sources for case in find_labelled([source], ConversionOptions()).cases]


def refused(check, *arguments, **options):
    with suppress(MMSCAError):
        check(*arguments, **options)
        return False
    return True


def within_brain(image):
    return BACKGROUNDS["z-scored by the brain"](image) * (image != 0)


def causes(scan):
    return require_prepared(check_scan(scan, allow_missing=False), allow=True)


def test_most_unprepared_scans_are_refused_and_no_background_is(cases):
    caught = defaultdict(list)
    scans = [
        {name: v.oriented_like(RAS) for name, v in read_scan(case).items()} for case in cases if "2mm" in str(case.mask)
    ]
    for number, (scan, other) in enumerate(zip(scans, [*scans[1:], scans[0]], strict=True)):
        brain, depth = scan["T1"].voxels != 0, depth_from(scan["T1"].voxels, voxel_mm=2)
        turned, borrowed = moved(scan["T1ce"].voxels, voxel_mm=2, axis=number % 3), other["Flair"].voxels

        def each(change, channels=CHANNELS, scan=scan):
            return {channel: change(scan[channel].voxels) for channel in channels}

        skull = partial(with_skull, depth=depth)
        changes = {
            "T1ce moved": {"T1ce": turned},
            "another patient's FLAIR": {"Flair": borrowed},
            "T1ce moved, then masked": {"T1ce": turned * brain},
            "another patient's FLAIR, then masked": {"Flair": borrowed * brain},
            "a skull on T1ce and FLAIR": each(skull, ["T1ce", "Flair"]),
            "a skull on all": each(skull),
            "a thin skull on all": each(partial(skull, bone=(2, 0.15), scalp=(2, 1.5))),
            "a thin bright rim on all": each(partial(skull, bone=(0, 0), scalp=(4, 1.5))),
            "a thin rim as bright as the brain": each(partial(skull, bone=(0, 0), scalp=(4, 1))),
            "z-scored, then splines": each(lambda image: BACKGROUNDS["splines"](within_brain(image))),
        } | {name: each(change) for name, change in BACKGROUNDS.items() if number % 3 == 0}
        for name, changed in changes.items():
            caught[name].append(bool(causes(scan | {c: replace(scan[c], voxels=v) for c, v in changed.items()})))
    print("".join(f"\n{name}: {sum(each)} of {len(each)} refused" for name, each in caught.items()))
    assert not any(any(caught[name]) for name in (*BACKGROUNDS, "z-scored, then splines"))
    assert all(np.mean(each) > 0.9 for name, each in caught.items() if name.endswith(("moved", "FLAIR", "all")))


def test_no_real_scan_is_refused_and_most_flips_from_left_to_right_are(cases, tmp_path):
    sequences = masks = 0
    for case in cases:
        scan, _ = read_labelled(case)
        flipped = replace(scan["T2"], voxels=scan["T2"].voxels[::-1])
        assert not causes(scan)
        sequences += MISALIGNED in causes(scan | {"T2": flipped})
        (mask := tmp_path / case.mask.name).write_bytes(case.mask.read_bytes())
        rewrite(mask, lambda labels: labels[::-1])
        masks += refused(read_labelled, replace(case, mask=mask))
    print(f"Of {len(cases)} scans, a flipped T2 is refused in {sequences} and a flipped mask in {masks}.")
    assert sequences == len(cases) and masks > 0.8 * len(cases)


def test_only_the_same_scan_at_another_resolution_is_alike(cases):
    pictures = [(case.name, asymmetry_map(read_scan(case)).astype(np.float32)) for case in cases]
    same, others = [], []
    for (one, first), (other, second) in itertools.combinations(pictures, 2):
        (same if one == other else others).append(abs(np.vdot(first, second)) / len(first))
    print(f"{len(same)} true pairs: at least {min(same):.2f}. {len(others)} others: at most {max(others):.2f}.")
    assert min(same) >= SAME_SCAN_CORRELATION > max(others)
