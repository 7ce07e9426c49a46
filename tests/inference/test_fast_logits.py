"""The fast paths beside nnU-Net's sliding window, for every kind of plan."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager

from nnunet_mmmsca.inference import logits
from nnunet_mmmsca.inference.one_pass import Axis, Tiling, wrap_for_one_pass
from nnunet_mmmsca.training import trainers, upstream

from helpers import architecture
from preprocessed import THICK

DEEP = (4, 8, 8, 8)
PLANS = {
    "3d": (architecture(widths=DEEP), [16, 24, 16]),
    "residual": (architecture(widths=DEEP, residual=True), [16, 24, 16]),
    "thick": (architecture(**THICK), [4, 24, 16]),
    "2d": (architecture(axes=2), [24, 16]),
}
every_network = pytest.mark.parametrize("trainer", ["StockTrainer", "MMSCATrainer"])


def both(trainer, kind, device):
    plans, patch = PLANS[kind]
    configuration = ConfigurationManager({"architecture": plans, "patch_size": patch, "batch_size": 2})
    build = getattr(trainers, trainer).build_network_architecture
    model = SimpleNamespace(
        configuration=configuration,
        labels=SimpleNamespace(num_segmentation_heads=3),
        mirror_axes=(0, len(patch) - 1),
        networks=[build(None, configuration, 2, 3, False).eval() for _ in range(2)],
    )
    return (
        each(copy.deepcopy(model), device=device, mirror=True)
        for each in (logits.StockPredictor, partial(logits.FastPredictor, one_pass=True, passes=None))
    )


def error(ours, theirs):
    ours, theirs = ours.float(), theirs.float()
    return (ours - theirs).norm() / theirs.norm()


@every_network
@pytest.mark.parametrize("kind", PLANS)
@pytest.mark.parametrize(("shape", "one_pass"), [((3, 19, 16), True), ((33, 41, 27), False)], ids=["one tile", "large"])
def test_tiles_and_a_single_tile_equal_nnunets(monkeypatch, device, trainer, kind, shape, one_pass):
    monkeypatch.setattr(upstream, "has_bfloat16", lambda: False)
    (stock, fast), data = both(trainer, kind, device), torch.randn(2, *shape)
    assert fast.in_one_pass(shape) == (one_pass and kind != "2d")
    middle = (..., slice(3, -3), slice(3, -3), slice(3, -3)) if not one_pass else ...
    # In the corners of a tile, nnU-Net's float16 weights underflow.
    assert error(*(run(data)[middle] for run in (fast, stock))) < (0.1 if one_pass else 0.02)


@every_network
@pytest.mark.parametrize("kind", ["3d", "residual", "thick"])
def test_one_pass_takes_sizes_that_the_strides_do_not_divide(device, trainer, kind):
    stock, fast = both(trainer, kind, device)
    data = torch.randn(2, PLANS[kind][1][0] + 1, 27, 21)
    assert fast.in_one_pass(data.shape[1:])
    ours, theirs = (run(data).float() for run in (fast, stock))
    assert ours.shape == theirs.shape and torch.corrcoef(torch.stack([ours.flatten(), theirs.flatten()]))[0, 1] > 0.5


@given(st.tuples(*[st.integers(2, 5)] * 3), st.integers(0, 2))
def test_far_from_the_others_a_tile_is_normalised_by_its_own_voxels(patch, axis):
    norm = torch.nn.Sequential(torch.nn.InstanceNorm3d(3, affine=True))
    torch.nn.init.normal_(norm[0].weight)
    tiles = [torch.randn(2, 3, *patch) * scale + scale for scale in (1, 5)]
    gap = torch.cat([tiles[0]] * 4, dim=2 + axis) * 100  # No tile covers it.
    volume, edge = torch.cat([tiles[0], gap, tiles[1]], dim=2 + axis), patch[axis]
    with torch.no_grad():
        expected, tiling = [norm(tile) for tile in tiles], Tiling([[1, 1, 1]])
        starts = [[0, 5 * edge] if each == axis else [0] for each in range(3)]
        tiling.set(list(map(Axis.of, volume.shape[2:], starts, patch)), torch.device("cpu"))
        wrap_for_one_pass(norm, tiling)
        first, *_, last = norm(volume).split(edge, dim=2 + axis)
    torch.testing.assert_close([first, last], expected, atol=1e-3, rtol=1e-3)


@given(st.sets(st.integers(0, 2)), st.integers(1, 12))
def test_the_passes_are_every_fold_with_every_mirroring_and_the_first_few_are_all_different(axes, folds):
    passes = logits.all_passes(sorted(axes), folds)
    assert len(set(passes)) == len(passes) == folds * 2 ** len(axes)
    assert len({fold for fold, _ in passes[:folds]}) == folds
    assert len({flip for _, flip in passes[: 2 ** len(axes)]}) == 2 ** len(axes)


@pytest.mark.parametrize(("shape", "per_tile", "passes"), [((32, 32, 32), 8, 8), ((35, 43, 34), 2, 16)])
def test_overlapping_tiles_share_out_the_folds_and_mirrorings(shape, per_tile, passes):
    networks, seen = [torch.nn.Identity() for _ in range(5)], []
    for fold, network in enumerate(networks):
        network.register_forward_pre_hook(lambda _, images, fold=fold: seen.extend([fold] * len(images[0])))
    configuration = ConfigurationManager({"architecture": architecture(), "patch_size": [32] * 3})
    labels, data = SimpleNamespace(num_segmentation_heads=2), torch.randn(2, *shape)
    model = SimpleNamespace(configuration=configuration, labels=labels, mirror_axes=(0, 1, 2), networks=networks)
    assert (
        error(logits.FastPredictor(model, device=torch.device("cpu"), mirror=True, passes=per_tile)(data), data) < 0.01
    )
    assert len(seen) == passes and set(seen) == set(range(5))
