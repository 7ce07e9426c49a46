"""The paper's recipe, and the settings that it is made of."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.run.load_pretrained_weights import load_pretrained_weights
from nnunetv2.run.run_training import maybe_load_checkpoint
from torch.nn.functional import normalize
from torch.nn.utils import parameters_to_vector

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.network.paper import PaperUNet
from nnunet_mmmsca.network.plan import UNetPlan
from nnunet_mmmsca.training import upstream
from nnunet_mmmsca.training.trainers import FastUNetTrainer, MMSCATrainer_paper, StockTrainer, WeightedCrossEntropy

from helpers import DATASET, architecture
from preprocessed import CLASSES, REGIONS, with_ignore, write_preprocessed


def network(outputs=3):
    return PaperUNet(UNetPlan.from_architecture(architecture(widths=(4, 4))), in_channels=2, out_channels=outputs)


@given(st.integers(0, 99), st.sampled_from([1, 30]))
def test_an_output_is_the_logit_of_its_summed_probability(seed, scale):
    regions, logits = network(), scale * torch.randn(2, 4, 3, 3, 3, generator=torch.manual_seed(seed))
    regions.set_outputs([[1, 2, 3], [2, 3], [3]], regions=True)
    p = logits.softmax(dim=1)
    expected = torch.stack([p[:, 1:].sum(dim=1), p[:, 2:].sum(dim=1), p[:, 3]], dim=1)
    assert regions.outputs(logits).isfinite().all()
    torch.testing.assert_close(regions.outputs(logits).sigmoid(), expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        network().outputs(logits).softmax(dim=1), logits[:, :3].softmax(dim=1), atol=1e-5, rtol=0
    )


def test_at_the_weighted_losss_minimum_the_outputs_are_the_true_frequencies():
    net, target = network(), torch.tensor([0] * 90 + [1] * 6 + [2] * 3 + [3]).view(1, 1, 100, 1, 1)
    net.set_outputs([[1, 2, 3], [2, 3], [3]], regions=True)
    loss = WeightedCrossEntropy(net.fitted("class_weights").copy_(100 / target.flatten().bincount()))
    optimiser = torch.optim.SGD([logits := torch.randn(1, 4, 1, 1, 1, requires_grad=True)], 2)
    for _ in range(60):
        optimiser.zero_grad()
        loss(logits.expand(1, 4, 100, 1, 1), target).backward()
        optimiser.step()
    assert net.outputs(logits).sigmoid().flatten().tolist() == pytest.approx([0.1, 0.04, 0.01], abs=1e-4)


def test_preprocessing_flattens_the_histogram_and_does_not_depend_on_the_tile():
    net, image = network(), torch.randn(1, 2, 30, 30, 30) * torch.tensor([1, 2]).view(2, 1, 1, 1)
    denoised = net.denoise(image)
    assert denoised.std() < 0.7 * image.std() and net.denoise(torch.ones_like(image)).allclose(torch.tensor(1.0))
    net.fit_curves(denoised[0].flatten(1).unbind())
    whole = net.equalise(denoised)
    for channel in whole[0]:
        torch.testing.assert_close(channel.histc(6, -(3**0.5), 3**0.5), torch.full([6], 4500.0), rtol=0.05, atol=0)
    tile = net.equalise(net.denoise(image[..., 5:15, 5:15, 5:15]))
    torch.testing.assert_close(tile[..., 1:-1, 1:-1, 1:-1], whole[..., 6:14, 6:14, 6:14])


@pytest.mark.parametrize(("dataset", "configuration"), [(REGIONS, "3d"), (CLASSES, "2d")], ids=["regions", "classes"])
def test_the_stock_predictor_gets_what_was_fitted_and_trained(make_trainer, device, dataset, configuration):
    trainer = make_trainer(MMSCATrainer_paper, configuration, dataset=dataset, device=device.type)
    trainer.run_training()
    assert isinstance(trainer.optimizer, torch.optim.AdamW) and trainer.logger.get_value("lrs", 0) == 1e-3
    assert trainer.results.record().recipe["patches_per_update"] == str(trainer.batch_size)
    predictor = nnUNetPredictor(device=device)
    predictor.initialize_from_trained_model_folder(str(Path(trainer.output_folder).parent), [0])
    weights = predictor.network.fitted("class_weights")[:4]
    assert weights.argmin() == 0 and (1 / weights).sum() == pytest.approx(1)
    image = torch.randn(1, 4, *trainer.configuration_manager.patch_size)
    with torch.no_grad():
        learnt = trainer.plain_network.cpu()(image)[0][:, :4].softmax(dim=1)
        classes = normalize(learnt / weights.view(4, *[1] * (image.ndim - 2)), p=1)
        outputs = predictor.label_manager.apply_inference_nonlin(predictor.network(image)[0])
    expected = classes[0] if dataset is CLASSES else classes[0].flip(0).cumsum(0).flip(0)[1:]
    torch.testing.assert_close(outputs, expected, atol=1e-3, rtol=0)


def test_foreground_patches_are_centred_on_necrosis_or_enhancing_tumour(make_trainer):
    trainer = make_trainer(MMSCATrainer_paper)
    trainer.initialize()
    store = trainer._case_store()
    labels = store.read("0", (slice(None),) * 3)[1]
    locations = store.info("0").class_locations
    assert {
        label: labels[tuple(torch.tensor(found).long().T)].unique().tolist() for label, found in locations.items()
    } == {2: [2], 3: [3]}


def test_it_sees_as_many_patches_as_the_others_in_at_most_200_epochs(make_trainer):
    ours, theirs = (
        make_trainer(kind, num_epochs=1000, num_iterations_per_epoch=250) for kind in (MMSCATrainer_paper, StockTrainer)
    )
    assert ours.num_epochs == 200
    assert ours.num_epochs * ours.num_iterations_per_epoch == theirs.num_epochs * theirs.num_iterations_per_epoch


@pytest.mark.parametrize(
    ("epochs", "steps", "given", "batch"),
    [(1000, 250, {}, 16), (100, 250, {}, 16), (20, 250, {}, 4), (18, 100, {}, 2), (1, 1, {"patches_per_update": 8}, 8)],
)
def test_a_short_schedule_shrinks_the_default_batch(make_trainer, epochs, steps, given, batch):
    trainer = make_trainer(MMSCATrainer_paper, num_epochs=epochs, num_iterations_per_epoch=steps, batch_size=2, **given)
    assert trainer.patches_per_update == batch


def test_pretrained_weights_of_the_other_recipe_load(make_trainer, tmp_path):
    source = PaperUNet.__base__(UNetPlan.from_architecture(architecture(widths=(4, 4))), in_channels=2, out_channels=3)
    torch.save({"network_weights": source.state_dict()}, tmp_path / "weights")
    load_pretrained_weights(target := network(), tmp_path / "weights")
    assert torch.equal(*(parameters_to_vector(each.encoder.parameters()) for each in (source, target)))


def test_early_stopping_never_sees_the_reported_cases_and_keeps_the_best_weights(make_trainer):
    settings = {"num_epochs": 30, "num_iterations_per_epoch": 1, "patience": 2, "patches_per_update": 2, "seed": 0}
    trainer, seen = make_trainer(MMSCATrainer_paper, **settings), {"train_step": set(), "validation_step": set()}
    for step, cases in seen.items():

        def watched(batch, step=getattr(trainer, step), cases=cases):  # noqa: B008
            cases.update(batch["keys"])
            result = step(batch)
            return (
                result | {"tp_hard": result["tp_hard"] * (trainer.current_epoch < 3)} if "tp_hard" in result else result
            )

        setattr(trainer, step, watched)
    trainer.run_training()
    training, reported = map(set, trainer.do_split())
    assert seen["train_step"] | seen["validation_step"] <= training - reported and seen["validation_step"]
    assert not seen["train_step"] & seen["validation_step"] and trainer.current_epoch <= 5
    final, best = (
        torch.load(Path(trainer.output_folder, f"checkpoint_{name}.pth"), weights_only=False)
        for name in ("final", "best")
    )
    assert all(map(torch.equal, final["network_weights"].values(), best["network_weights"].values()))
    resumed = make_trainer(MMSCATrainer_paper, **settings)
    maybe_load_checkpoint(resumed, continue_training=True, validation_only=False)
    resumed.run_training()
    assert resumed.current_epoch == trainer.current_epoch


def test_accumulated_batches_make_the_update_of_one_large_batch(make_trainer, monkeypatch):
    monkeypatch.setattr(upstream, "has_bfloat16", lambda: False)
    small, large = (make_trainer(FastUNetTrainer, seed=0, **s) for s in ({"patches_per_update": 4}, {"batch_size": 4}))
    small.initialize(), large.initialize()
    start, halves = (
        parameters_to_vector(large.network.parameters()),
        list(itertools.islice(small.get_dataloaders()[0], 2)),
    )
    for half in halves:
        small.train_step(half)
    targets = [torch.cat(level) for level in zip(*(half["target"] for half in halves), strict=True)]
    large.train_step({"data": torch.cat([half["data"] for half in halves]), "target": targets})
    ours, expected = (parameters_to_vector(each.network.parameters()) - start for each in (small, large))
    assert (ours - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        (StockTrainer, {"initial_lr": 0.1}, "cannot follow initial_lr"),
        (FastUNetTrainer, {"optimizer": "lion"}, "optimizer must be"),
        (FastUNetTrainer, {"patience": 3}, "needs set_aside"),
        (MMSCATrainer_paper, {"dataset": with_ignore(REGIONS)}, "ignore label"),
    ],
)
def test_a_setting_that_would_not_be_followed_is_refused(make_trainer, kind, options, cause):
    with pytest.raises(MMSCAError, match=cause):
        make_trainer(kind, **options).initialize()


def test_configure_writes_settings_under_a_name_that_states_them(mmsca, tmp_path, monkeypatch):
    write_preprocessed(tmp_path)
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path / "nnUNet_preprocessed"))
    name = mmsca(
        "configure", "-d", 1, "-c", "3d", "--epochs", 7, "--optimizer", "adam", "--lr", "1e-3", "--batch", 8
    ).split()[-1]
    plans = json.loads((tmp_path / "nnUNet_preprocessed" / DATASET / "nnUNetPlans.json").read_text())["configurations"]
    assert name == "3d_7epochs_adam_lr0.001_batch8" and plans["3d_7epochs"]["num_epochs"] == 7
    assert plans[name] == {
        "inherits_from": "3d_7epochs",
        "optimizer": "adam",
        "initial_lr": 1e-3,
        "patches_per_update": 8,
    }
    assert "cannot be 3" in mmsca("configure", "-d", 1, "-c", "3d", "--batch", 3, fails=True)
