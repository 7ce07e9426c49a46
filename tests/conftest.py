import os
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from helpers import DATASET, FOLDERS, NEEDS_GPU, edit, run
from hypothesis import settings
from preprocessed import trainer_factory

from nnunet_mmmsca.brats.phantoms import write_phantom
from nnunet_mmmsca.cli.main import main
from nnunet_mmmsca.inference.postprocessing import PLANS_KEY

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
def finished_study(tmp_path_factory, demo_arguments):
    """One real study, shared by all test processes. Tests that write must take a copy."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = base / "a stüdy"
    with FileLock(base / "study.lock"):
        if not (base / "study.out").exists():
            (base / "study.out").write_text(run("mmsca", *demo_arguments, "-o", folder, nnUNet_n_proc_DA="0"))
    return folder


@pytest.fixture
def study(finished_study, tmp_path):
    return shutil.copytree(finished_study, tmp_path / "study")


@pytest.fixture
def make_trainer(tmp_path, monkeypatch):
    return trainer_factory(tmp_path, monkeypatch)


@pytest.fixture
def copy_model(finished_study, tmp_path):
    def copy(trainer="MMSCATrainer", to="models"):
        source = next((finished_study / "nnUNet_results" / DATASET).glob(f"{trainer}__nnUNetPlans*"))
        model = shutil.copytree(source, tmp_path / to / source.name, ignore=shutil.ignore_patterns("validation"))
        edit(model / "plans.json", lambda plans: plans.pop(PLANS_KEY))
        return model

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
