"""The checks that rest on thresholds, on real scans. With -s they print the figures in results/."""

import itertools
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from helpers import REAL_DATA, rewrite

from nnunet_mmmsca.brats.cases import find_labelled
from nnunet_mmmsca.brats.likeness import SAME_SCAN, asymmetry
from nnunet_mmmsca.brats.options import ConversionOptions
from nnunet_mmmsca.brats.scans import check_scan, read_labelled, read_scan
from nnunet_mmmsca.brats.sources import read_source
from nnunet_mmmsca.errors import MMSCAError

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not REAL_DATA.exists(), reason="needs the real cases")]


@pytest.fixture(scope="module")
def cases():
    sources = [read_source(REAL_DATA / name) for name in ("brats-2mm", "brats-1mm")]
    return [case for source in sources for case in find_labelled([source], ConversionOptions()).cases]


def refused(check, *arguments, **options):
    with suppress(MMSCAError):
        check(*arguments, **options)
        return False
    return True


def test_no_real_scan_is_refused_and_most_flips_from_left_to_right_are(cases, tmp_path):
    sequences = masks = 0
    for case in cases:
        scan, _ = read_labelled(case)
        flipped = replace(scan["T2"], voxels=scan["T2"].voxels[::-1])
        sequences += refused(check_scan, scan | {"T2": flipped}, may_lack=False)
        (mask := tmp_path / case.mask.name).write_bytes(case.mask.read_bytes())
        rewrite(mask, lambda labels: labels[::-1])
        masks += refused(read_labelled, replace(case, mask=mask))
    print(f"Of {len(cases)} scans, a flipped T2 is refused in {sequences} and a flipped mask in {masks}.")
    assert sequences == len(cases) and masks > 0.8 * len(cases)


def test_only_the_same_scan_at_another_resolution_is_alike(cases):
    pictures = [(case.name, asymmetry(read_scan(case)).astype(np.float32)) for case in cases]
    same, others = [], []
    for (one, first), (other, second) in itertools.combinations(pictures, 2):
        (same if one == other else others).append(abs(np.vdot(first, second)) / len(first))
    print(f"{len(same)} true pairs: at least {min(same):.2f}. {len(others)} others: at most {max(others):.2f}.")
    assert min(same) >= SAME_SCAN > max(others)
