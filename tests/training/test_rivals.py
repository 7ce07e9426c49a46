"""What nnU-Net and our engine expect of each of the paper's rivals."""

import sys
from pathlib import Path

import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.training import trainers
from nnunet_mmmsca.training.lookup import network_size
from nnunet_mmmsca.training.names import RIVALS

from helpers import architecture
from preprocessed import CLASSES

every_rival = pytest.mark.parametrize("name", RIVALS)


def build(name, plans, patch):
    configuration = ConfigurationManager({"architecture": plans, "patch_size": patch})
    return getattr(trainers, name).build_network_architecture(None, configuration, 4, 3, False)


@every_rival
@pytest.mark.parametrize("configuration", ["3d", "thick"])
def test_a_step_reaches_every_parameter_and_the_stock_predictor_loads_the_result(
    make_trainer, device, name, configuration
):
    brief = {"num_epochs": 1, "num_iterations_per_epoch": 1, "num_val_iterations_per_epoch": 1}
    dataset = {"dataset": CLASSES} if configuration == "thick" else {}
    trainer = make_trainer(getattr(trainers, name), configuration, device=device.type, **brief, **dataset)
    if device.type == "cuda":  # At its usual first scale, a float16 step overflows and is skipped.
        trainer.grad_scaler = torch.GradScaler("cuda", init_scale=1)
    trainer.run_training()
    assert [key for key, p in trainer.network.named_parameters() if p.grad is None or not p.grad.isfinite().all()] == []
    assert isinstance(trainer.optimizer, torch.optim.AdamW if name.startswith(("Swin", "Trans")) else torch.optim.SGD)
    predictor = nnUNetPredictor(use_mirroring=False, device=device, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(Path(trainer.output_folder).parent), [0])
    data = torch.randn(4, *trainer.configuration_manager.patch_size)
    with torch.no_grad():
        expected = trainer.network.eval()(data[None].to(device))[0].cpu()
    middle = (..., slice(6, -6), slice(6, -6))  # In the corners of a tile, nnU-Net's float16 weights underflow.
    logits = predictor.predict_logits_from_preprocessed_data(data).float()
    assert (logits - expected)[middle].norm() < 0.05 * expected[middle].norm()
    parameters, flops = network_size(name, trainer.plans_manager.plans, configuration, trainer.dataset_json)
    assert parameters == sum(p.numel() for p in trainer.network.parameters()) and flops > 0


@every_rival
def test_a_2d_plan_is_refused_and_a_wider_plan_gives_a_larger_network(name):
    with pytest.raises(MMSCAError, match="only 3D plans"):
        build(name, architecture(axes=2), [32, 32])
    narrow, wide = (build(name, architecture(widths=widths, residual=True), [16] * 3) for widths in ((8, 8), (16, 16)))
    assert sum(p.numel() for p in wide.parameters()) > 2 * sum(p.numel() for p in narrow.parameters())


def test_our_forward_pass_of_swin_unetr_is_monais_where_that_takes_the_size():
    network, image = build("SwinUNETRTrainer", architecture(), [64] * 3).eval(), torch.randn(1, 4, 64, 64, 64)
    with torch.no_grad():
        torch.testing.assert_close(network(image), network.network(image))


def test_unet_plus_plus_is_monais_and_compiles_as_one_graph():
    from monai.networks.nets import BasicUNetPlusPlus

    ours, image = build("UNetPlusPlusTrainer", architecture(widths=(4, 4)), [32] * 3), torch.randn(1, 4, 33, 34, 40)
    theirs = BasicUNetPlusPlus(3, 4, 3, [4] * 6, deep_supervision=True)
    theirs.load_state_dict(ours.network.state_dict())
    with torch.no_grad():
        compiled = torch.compile(ours, fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(image), torch.stack(theirs(image)).mean(dim=0))


def test_without_monai_its_networks_name_the_extra_and_the_others_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "monai.networks", None)
    with pytest.raises(MMSCAError, match=r"nnunet-mmmsca\[monai\]"):
        build("UNetPlusPlusTrainer", architecture(), [16] * 3)
    assert build("SegNetTrainer", architecture(), [16] * 3)(torch.randn(1, 4, 16, 16, 16)).shape == (1, 3, 16, 16, 16)
