import os
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from nnunet_mmmsca.brats.phantoms import write_phantom
from nnunet_mmmsca.cli.main import main

from helpers import DATASET, FOLDERS, NEEDS_GPU, run
from models import write_fitted_model
from preprocessed import trainer_factory

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded_and_without_nnunet_folders(monkeypatch):
    torch.manual_seed(0)
    for name in FOLDERS:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, NEEDS_GPU])])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def mmsca(capsys):
    """Runs the command in this process. Returns its output or, if it must fail, its one message."""

    def call(*arguments, fails=False):
        code = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert code == int(fails), err
        assert err.count("mmsca: error:") == int(fails)
        call.log = err
        return err if fails else out

    return call


@pytest.fixture
def convert(mmsca, tmp_path, monkeypatch):
    """Converts into a new dataset. Returns its folder or, if it must fail, the message."""
    monkeypatch.setenv("nnUNet_raw", str(raw := tmp_path / "raw"))

    def call(*arguments, fails=False):
        before = set(raw.glob("*"))
        output = mmsca("convert", *arguments, "-d", len(before) + 1, fails=fails)
        call.log = mmsca.log
        assert len(set(raw.glob("*")) - before) == int(not fails)
        return output if fails else Path(output.strip())

    return call


@pytest.fixture(scope="session")
def demo_arguments():
    return ("study", "--demo", "--folds", "0", "--epochs", "2", "--ensemble")


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Returns a folder that `make` has filled, and that all test processes share. Tests that write take a copy."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def folder(name, make):
        with FileLock(base / f"{name}.lock"):
            if not (base / f"{name}.done").exists():
                make(base / name)
                (base / f"{name}.done").touch()
        return base / name

    return folder


@pytest.fixture(scope="session")
def finished_study(made_once, demo_arguments):
    def make(folder):
        output = run("mmsca", *demo_arguments, "-o", folder, nnUNet_n_proc_DA="0")
        folder.with_name("study.out").write_text(output)

    return made_once("a stüdy", make)


@pytest.fixture
def study(finished_study, tmp_path):
    return shutil.copytree(finished_study, tmp_path / "study")


@pytest.fixture
def make_trainer(tmp_path, monkeypatch):
    return trainer_factory(tmp_path, monkeypatch)


@pytest.fixture
def copy_model(made_once, tmp_path):
    def copy(trainer="MMSCATrainer", to="models"):
        (source,) = made_once(trainer, lambda results: write_fitted_model(results, trainer)).glob("*/*")
        return shutil.copytree(source, tmp_path / to / DATASET / source.name)

    return copy


@pytest.fixture
def model(copy_model):
    return copy_model()


@pytest.fixture
def case(tmp_path):
    return write_phantom(tmp_path / "in", "BraTS2021_00100", seed=100)


@pytest.fixture
def predict(mmsca, model, tmp_path):
    def call(*arguments, to="out", models=(model,), **options):
        quick = ("--disable_tta", "-device", "cpu")
        output = mmsca("predict", *arguments, "-m", *models, "-o", tmp_path / to, *quick, **options)
        return output if options.get("fails") else tmp_path / to

    return call
