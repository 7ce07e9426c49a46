"""Each block against the paper's description of it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.network.gaf import GAF
from nnunet_mmmsca.network.msca import MSCA, PooledBranch
from nnunet_mmmsca.network.plan import UNetPlan
from nnunet_mmmsca.network.stem import ModalityStems, StandInStems
from nnunet_mmmsca.network.unet import MMSCAUNet

from helpers import architecture

PLAN = UNetPlan.from_architecture(architecture())


def test_gaf_equals_its_equation_and_so_do_its_gradients():
    gaf = GAF(nn.Conv3d, width=5).double()
    inputs = encoded, decoded = [torch.randn(2, 5, 3, 4, 6, dtype=torch.double, requires_grad=True) for _ in range(2)]
    weight = torch.cat([gaf.from_encoder.weight, gaf.from_decoder.weight], 1).flatten(1)
    logit = torch.einsum("oi,bi...->bo...", weight, torch.cat(inputs, 1)) + gaf.from_decoder.bias.view(-1, 1, 1, 1)
    expected = logit.sigmoid() * decoded + (1 - logit.sigmoid()) * encoded
    fused = gaf(encoded, decoded)
    torch.testing.assert_close(fused, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), inputs) for out in (fused, expected)))


@given(st.lists(st.booleans(), min_size=2, max_size=5).filter(any))
def test_only_the_stem_of_an_absent_modality_reads_the_others(present):
    stems = StandInStems(PLAN.style, modalities=len(present), width=10, kernel=[3, 3, 3])
    images = torch.randn(2, len(present), 4, 4, 4)
    images[0] *= torch.tensor(present).view(-1, 1, 1, 1)
    differs = (stems.convolve(images) != ModalityStems.convolve(stems, images)).reshape(2, len(present), -1).any(2)
    assert (~differs).tolist() == [present, [True] * len(present)]


@given(modalities=st.integers(1, 9), width=st.integers(1, 33), data=st.data())
def test_a_stem_sees_only_its_own_modality(modalities, width, data):
    stems = ModalityStems(PLAN.style, modalities=modalities, width=width, kernel=[3, 3, 3])
    changed = data.draw(st.integers(0, modalities - 1))
    image = torch.randn(1, modalities, 4, 4, 4)
    other = image.clone()
    other[:, changed] = torch.randn(4, 4, 4)
    moved = (stems(image) != stems(other)).reshape(modalities, -1).any(1)
    assert moved.tolist() == [modality == changed for modality in range(modalities)]
    assert width <= stems.width < width + modalities


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("branch", [0, 1, 2], ids=["small", "medium", "global"])
def test_every_msca_branch_changes_the_networks_output(level, branch):
    network = MMSCAUNet(PLAN, in_channels=4, out_channels=3).double()
    image = torch.randn(1, 4, 32, 32, 32, dtype=torch.double)
    before = network(image)
    network.encoder.contexts[level].branches[branch].register_forward_hook(lambda _, __, output: output * 0)
    assert (network(image) - before).abs().mean() > 1e-4


def test_a_following_instance_norm_does_not_cancel_the_global_branch():
    """Without padding, which would let a constant leak in at the borders."""
    msca = MSCA(PLAN.style, width=8, kernel=[3, 3, 3]).double()
    features, norm = torch.randn(1, 8, 8, 8, 8, dtype=torch.double), nn.InstanceNorm3d(8)
    before = norm(msca(features))
    msca.branches[2].register_forward_hook(lambda _, __, output: output * 100)
    assert (norm(msca(features)) - before).abs().mean() > 1e-3


@given(st.lists(st.integers(1, 11), min_size=2, max_size=3))
def test_msca_keeps_any_shape(shape):
    style = UNetPlan.from_architecture(architecture(axes=len(shape))).style
    features = torch.randn(1, 6, *shape)
    assert MSCA(style, width=6, kernel=[3] * len(shape))(features).shape == features.shape


def test_pooling_windows_stay_in_place_when_the_input_grows():
    branch, features = PooledBranch(nn.Identity(), [4, 4]), torch.randn(1, 1, 19, 8)
    torch.testing.assert_close(branch(features)[:, :, :14], branch(features[:, :, :16])[:, :, :14])


def test_msca_does_not_pool_across_thick_slices():
    branch = MSCA(PLAN.style, width=8, kernel=[1, 3, 3]).branches[1]
    features = torch.randn(1, 8, 4, 8, 8)
    torch.testing.assert_close(branch(features)[:, :, :1], branch(features[:, :, :1]))


@pytest.mark.parametrize(
    ("plans", "cause"),
    [
        (architecture() | {"network_class_name": "some.Transformer"}, "some.Transformer"),
        (architecture(widths=[8]), "at least 2 stages"),
        (architecture(axes=1), "Conv1d"),
        (architecture(nonlin=None), "nonlin is not set"),
        (architecture(norm_op="torch.nn.NoSuchNorm"), "NoSuchNorm"),
        (architecture(nonlin_first=True), "nonlin_first"),
        (architecture(features_per_stage=[8, 16]), "features_per_stage must have 3 entries"),
    ],
)
def test_a_plan_that_cannot_be_served_is_refused_with_its_cause(plans, cause):
    with pytest.raises(MMSCAError, match=cause):
        UNetPlan.from_architecture(plans)
