"""The engine's batches against those of nnU-Net's own loader."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from batchgeneratorsv2.transforms.base.basic_transform import ImageOnlyTransform
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from scipy import stats

from nnunet_mmmsca.errors import MMSCAError
from nnunet_mmmsca.training.engine.loader import BatchMaker, CaseStore, seed_generators, stream_batches
from nnunet_mmmsca.training.engine.slices import augment_slices
from nnunet_mmmsca.training.trainers import FastUNetTrainer, MMSCATrainer
from nnunet_mmmsca.utils import memory
from nnunet_mmmsca.utils.memory import GIB, cache_budget, cgroup_memory

from preprocessed import CLASSES, REGIONS, with_ignore

KINDS = [
    ("3d", REGIONS),
    ("3d", with_ignore(CLASSES)),
    ("2d", with_ignore(REGIONS)),
    ("thick", CLASSES),
]
every_kind = pytest.mark.parametrize(("configuration", "dataset"), KINDS, ids=["3d", "ignore", "2d", "thick slices"])


def initialised(trainer):
    trainer.initialize()
    return trainer


def case_store(trainer, budget=2**30):
    cases = trainer.dataset_class(trainer.preprocessed_dataset_folder)
    return CaseStore(cases, budget=budget, dtype=torch.float16, pinned=False)


def make_batch(maker):
    samples = maker.choose()
    return maker.assemble(samples, list(map(maker.read, samples)))


@every_kind
@pytest.mark.parametrize("stream", [0, 1], ids=["training", "validation"])
@pytest.mark.parametrize("oversampled", [0.0, 1.0], ids=["anywhere", "foreground"])
def test_equal_random_numbers_give_nnunets_patch(make_trainer, device, configuration, dataset, stream, oversampled):
    """With a batch of one, both loaders draw their numbers in the same order."""
    theirs, ours = (
        make_trainer(kind, configuration, dataset=dataset, batch_size=1) for kind in (nnUNetTrainer, FastUNetTrainer)
    )
    theirs.oversample_foreground_percent = ours.oversample_foreground_percent = oversampled
    stock = initialised(theirs).get_dataloaders()[stream].data_loader
    maker = BatchMaker(initialised(ours).stock_loaders()[stream], case_store(ours), device)
    equal = []
    for seed in range(10 if stream else 60):
        seed_generators(seed)
        expected = next(stock)
        seed_generators(seed)
        batch = make_batch(maker)
        assert batch["keys"] == list(expected["keys"])
        for target, wanted in zip(batch["target"], expected["target"], strict=True):
            assert (target.shape, target.dtype, target.device.type) == (wanted.shape, wanted.dtype, device.type)
        differing = [(a.cpu() != b).float().mean() for a, b in zip(batch["target"], expected["target"], strict=True)]
        same_image = ((batch["data"].cpu() - expected["data"]).abs() > 2e-3).float().mean() < 0.005
        equal.append(same_image and max(differing) < 0.01)  # nnU-Net breaks near ties in float16.
    # A GPU draws its own noise, and so leaves the host's generator in another state, for a tenth of the patches.
    assert np.mean(equal) >= (1 if device.type == "cpu" else 0.7)


def test_whole_batches_are_distributed_like_nnunets(make_trainer):
    def statistics(kind):
        seed_generators(0)
        loader = initialised(make_trainer(kind, seed=0)).get_dataloaders()[0]
        batches = [next(loader) for _ in range(200)]
        images, masks = torch.stack([b["data"] for b in batches]), torch.stack([b["target"][0] for b in batches])
        each = (images.mean((2, 3, 4, 5)), images.std((2, 3, 4, 5)), masks.float().mean((2, 3, 4, 5)))
        return torch.cat(each, dim=1).T  # Kept apart by place in the batch: only the last is oversampled.

    ours, theirs = statistics(FastUNetTrainer), statistics(nnUNetTrainer)
    assert min(stats.ks_2samp(*pair).pvalue for pair in zip(ours, theirs, strict=True)) > 0.005
    assert stats.ks_2samp(ours[-1], theirs[-2]).pvalue < 0.005


@pytest.mark.parametrize("dataset", [REGIONS, with_ignore(CLASSES)])
def test_slices_that_are_augmented_together_are_those_augmented_one_by_one(make_trainer, dataset):
    trainer = initialised(make_trainer(FastUNetTrainer, "2d", dataset=dataset, batch_size=60))
    maker, batches = BatchMaker(trainer.stock_loaders()[0], case_store(trainer), trainer.device), []
    noise, *maker.augmentation.per_sample = maker.augmentation.per_sample  # It draws its values in another order.
    for maker.batches_slices in (False, True):
        seed_generators(0)
        batches.append(make_batch(maker))
    apart, together = batches
    assert ((apart["data"] - together["data"]).abs() > 5e-3).float().mean() < 1e-3
    assert all((a != b).float().mean() < 1e-3 for a, b in zip(apart["target"], together["target"], strict=True))
    maker.augmentation.per_sample, noise.transform.noise_variance, noise.apply_probability = (noise,), (0.1, 0.1), 1
    noisy, _ = augment_slices(torch.zeros(9, 4, 20, 20), torch.zeros(9, 1, 20, 20), maker.augmentation)
    assert noisy.std().item() == pytest.approx(0.1, rel=0.05)


@every_kind
def test_nothing_waits_for_the_device_or_stays_on_the_host(make_trainer, configuration, dataset):
    """A meta tensor has no values to read, and refuses to be mixed with one on the host."""
    trainer = initialised(make_trainer(FastUNetTrainer, configuration, dataset=dataset))
    maker = BatchMaker(trainer.stock_loaders()[0], case_store(trainer), torch.device("meta"))
    seed_generators(0)
    for _ in range(25):
        batch = make_batch(maker)
        assert all(tensor.is_meta for tensor in (batch["data"], *batch["target"]))


def test_batches_depend_on_neither_the_cache_nor_where_the_stream_started(make_trainer):
    trainer = initialised(make_trainer(FastUNetTrainer))
    stores = [case_store(trainer, budget) for budget in (2**30, 500_000, 0)]
    last = []
    for start, cases in enumerate(stores):
        loader = stream_batches(BatchMaker(trainer.stock_loaders()[0], cases, trainer.device), seed=(1,), start=start)
        last.append(torch.stack([next(loader)["data"] for _ in range(start, 12)][-8:]))
    assert torch.equal(last[0], last[1]) and torch.equal(last[0], last[2])
    assert not torch.equal(last[0][0], last[0][1])
    assert stores[0].cached_bytes > 500_000 >= stores[1].cached_bytes > stores[2].cached_bytes == 0


def test_the_cache_stops_growing_when_other_runs_fill_the_jobs_memory(make_trainer, monkeypatch):
    cases = case_store(initialised(make_trainer(FastUNetTrainer)))
    monkeypatch.setattr(memory, "cgroup_memory", lambda: [(128 * GIB, 100 * GIB)])
    assert cases.read("0", (slice(2),) * 3)[0].shape == (4, 2, 2, 2)
    assert cases.cached_bytes == 0


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/job/step\n", "job/memory.max": "1000\n", "job/step/memory.max": "max\n"},
        {"proc/self/cgroup": "3:cpu:/other\n2:memory:/job\n", "memory/job/memory.limit_in_bytes": "1000\n"},
        {"proc/self/cgroup": "0::/seen/from/the/host\n", "memory.max": "1000\n"},
    ],
    ids=["version 2", "version 1", "container"],
)
def test_the_jobs_memory_limit_is_found(tmp_path, files):
    for name, text in files.items():
        path = tmp_path / ("" if name.startswith("proc") else "sys/fs/cgroup") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        usage = "rss 1\ntotal_rss 300\n" if "limit_in_bytes" in name else "anon 300\nfile 600\nanon_thp 100\n"
        path.with_name("memory.stat").write_text(usage)
    assert cgroup_memory(tmp_path) == [(1000, 300)]


def test_the_budget_follows_the_jobs_limit_and_is_shared_between_ranks(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GIB))
    monkeypatch.setattr(memory, "cgroup_memory", lambda: [(32 * GIB, 0)])
    budgets = [cache_budget(on_cpu=False, ranks=ranks) / GIB for ranks in (1, 2, 16)]
    assert budgets == [14, 6, 0]


def test_a_trainer_with_its_own_transforms_keeps_nnunets_loader_and_says_so(make_trainer, capsys):
    class OwnTransforms(FastUNetTrainer):
        @staticmethod
        def get_training_transforms(*arguments, **options):
            return nnUNetTrainer.get_training_transforms(*arguments, **options)

    trainer = make_trainer(OwnTransforms, num_epochs=1)
    trainer.run_training()
    assert "Using nnU-Net's own data loader" in capsys.readouterr().out
    assert np.isfinite(trainer.logger.get_value("train_losses", 0))


def test_a_cascade_trains_on_nnunets_loader_and_says_so(make_trainer, capsys):
    trainer = initialised(make_trainer(MMSCATrainer, num_epochs=1, previous_stage="2d"))
    previous = Path(trainer.folder_with_segs_from_previous_stage)
    previous.mkdir(parents=True)
    cases = trainer.dataset_class(trainer.preprocessed_dataset_folder)
    for case in cases.identifiers:
        cases.save_seg(cases.load_case(case)[1][0].clip(0), str(previous / case))
    trainer.run_training()
    assert "does not cover the second stage of a cascade" in capsys.readouterr().out
    assert np.isfinite(trainer.logger.get_value("train_losses", 0))


class Doubling(ImageOnlyTransform):
    def _apply_to_image(self, image, **_):
        return 2 * image


def test_a_transform_that_the_engine_does_not_know_is_applied_or_refused(make_trainer):
    def first_batch(place):
        class Own(FastUNetTrainer):
            def adapt_transforms(self, pipeline):
                if place is not None:
                    pipeline.transforms.insert(place(pipeline.transforms), Doubling())
                return pipeline

        return next(initialised(make_trainer(Own, seed=0)).get_dataloaders()[1])["data"]

    torch.testing.assert_close(first_batch(lambda steps: int(len(steps) > 5)), 2 * first_batch(None))
    with pytest.raises(MMSCAError, match="cannot run Doubling at that place"):
        first_batch(len)
