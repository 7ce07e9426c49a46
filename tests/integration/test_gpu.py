"""The paths that users take on a GPU. Those that count launches or limit memory need the simulated device."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager

from nnunet_mmmsca import Segmenter
from nnunet_mmmsca.brats.phantoms import write_phantoms
from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.inference import logits
from nnunet_mmmsca.study import runner
from nnunet_mmmsca.study.options import StudyOptions
from nnunet_mmmsca.study.prepare import open_study, preprocess_once
from nnunet_mmmsca.study.runner import run_locally
from nnunet_mmmsca.study.runs import list_runs
from nnunet_mmmsca.training import trainers

from helpers import NEEDS_GPU, architecture

pytestmark = [pytest.mark.gpu, NEEDS_GPU]
GIB = 2**30


@pytest.fixture
def simulator():
    if "simcuda" not in sys.modules:
        pytest.skip("needs the simulated device")
    yield (simcuda := sys.modules["simcuda"])
    simcuda.S.limit, simcuda.S.backing = None, "cpu"


def test_a_studys_worker_trains_and_its_model_predicts(tmp_path, case):
    options = StudyOptions(trainers=["MMSCATrainer"], folds=[0], preset="tiny", device="cuda", seeds=[1])
    write_phantoms(tmp_path / "scans", count=5)
    with open_study([tmp_path / "scans"], tmp_path / "study", options) as study:
        preprocess_once(study.workspace, study.experiment)
        brief = {"num_epochs": 1, "num_iterations_per_epoch": 3, "num_val_iterations_per_epoch": 1}
        (run,) = list_runs(study.workspace, study.experiment.with_entries("brief", brief), options)
        assert run_locally([run], device="cuda:0") == [] and run.fold.is_finished
    assert "Augmenting on cuda" in study.workspace.log(run.name).read_text()
    assert Segmenter(run.model.path, device="cuda", mirror=False)(case).shape == (40, 40, 26)


@pytest.mark.parametrize(
    ("cores", "gib", "small", "slots"), [(16, 80, 1, 8), (16, 8, 1, 2), (1, 80, 1, 1), (16, 80, 0, 1)]
)
def test_only_small_runs_share_a_gpu_and_they_are_not_compiled(monkeypatch, cores, gib, small, slots):
    monkeypatch.delenv("nnUNet_compile", raising=False)
    monkeypatch.setattr(runner, "usable_cores", lambda: cores)
    monkeypatch.setattr(runner, "usable_bytes", lambda: 64 * GIB)
    monkeypatch.setattr(runner, "Runner", lambda made: SimpleNamespace(run=lambda _: made))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gib * GIB))
    made = run_locally(range(30), device="cuda:0", side_by_side=small)
    assert [slot.cores for slot in made] == [cores // slots] * slots
    assert made[0].environment.get("nnUNet_compile") == ("false" if small else None)


@pytest.mark.parametrize("kind", [trainers.MMSCATrainer, trainers.MMSCATrainer_fast])
def test_a_training_resumes(make_trainer, kind):
    first = make_trainer(kind, device="cuda", num_epochs=1, seed=0)
    first.run_training()
    second = make_trainer(kind, device="cuda", num_epochs=5 if kind.__name__.endswith("fast") else 2, seed=0)
    second.load_checkpoint(str(first.results.checkpoint()))
    second.run_training()
    assert sorted(second.results.epochs()) == [0, 1] and second.results.is_trained


def test_the_gpus_mask_is_the_cpus(model, case):
    on_gpu, on_cpu = (Segmenter(model, device=name, mirror=False)(case).get_fdata() for name in ("cuda", "cpu"))
    assert on_cpu.any() and np.sum(on_gpu != on_cpu) < 0.02 * np.count_nonzero(on_cpu)


@pytest.mark.parametrize(("configuration", "batch", "limit"), [("2d", 105, 250), ("3d", 2, 400)])
def test_a_batch_takes_few_launches_and_no_sync(simulator, make_trainer, configuration, batch, limit):
    trainer = make_trainer(trainers.MMSCATrainer, configuration, device="cuda", batch_size=batch, seed=0)
    trainer.initialize()
    loader = trainer.get_dataloaders()[0]
    next(loader)
    simulator.reset()
    for _ in range(5):
        next(loader)
    print(f"{configuration}: {simulator.S.launches.total() / 5:.0f} launches a batch")
    assert simulator.S.launches.total() / 5 < limit
    assert [place for place in simulator.S.syncs if not place.startswith("(staged)")] == []


@pytest.mark.parametrize(
    ("name", "free", "claimed"),
    [("MMSCATrainer", 3.3, 3.3), ("MMSCATrainer", 1.8, 40), ("StockTrainer", 3.3, 40), ("SwinUNETRTrainer", 7.3, 40)],
)
def test_a_full_size_ensemble_predicts_in_the_memory_that_there_is(simulator, monkeypatch, name, free, claimed):
    """Of a card's GiB, 0.7 are left for what is not simulated. Less may be `free` than was `claimed` at loading."""
    plans = {"architecture": architecture(widths=(32, 64, 128, 256, 320, 320)), "patch_size": [128] * 3}
    configuration, build = ConfigurationManager(plans), getattr(trainers, name).build_network_architecture
    with torch.device("meta"):
        networks = [build(None, configuration, 4, 3, False).eval().to("meta") for _ in range(5)]
    labels = SimpleNamespace(num_segmentation_heads=3)
    model = SimpleNamespace(configuration=configuration, labels=labels, mirror_axes=(0, 1, 2), networks=networks)
    monkeypatch.setattr(logits, "compute_gaussian", lambda patch, _, **options: torch.ones(patch, **options))
    simulator.S.backing, before = "meta", simulator.S.live
    simulator.S.limit = before + int(claimed * GIB)
    predictor = logits.FastPredictor(model, device=torch.device("cuda"), mirror=True, passes=1)
    simulator.S.limit = before + int(free * GIB)
    simulator.reset()
    assert predictor(torch.zeros(4, 140, 172, 137)).shape == (3, 140, 172, 137)
    print(f"{name}: {(simulator.S.peak - before) / GIB:.1f} GiB")
    assert simulator.S.biggest < 2**31


def test_a_full_gpu_is_an_error_that_names_the_remedy(simulator, model):
    simulator.S.limit = simulator.S.live + 1
    with pytest.raises(MMSCAError, match="no room for the models"):
        Segmenter(model, device="cuda")
