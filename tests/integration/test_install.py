"""Each way of installing, into a new environment that borrows this one's dependencies."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv

import nnunetv2
import pytest

from nnunet_mmmsca import discovery
from nnunet_mmmsca.cli.parser import build_parser

from helpers import ROOT, environment, run, snapshot

FIND = """
import pickle, nnunetv2
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name as find
pickle.dumps(find("MMSCATrainer"))
import nnunet_mmmsca
print(nnunetv2.__file__, nnunet_mmmsca.__file__)
"""


def call(*command, cwd=None, **extra):
    env = environment(PYTHONDONTWRITEBYTECODE="1", **extra)
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    shutil.copytree(ROOT / "nnunet_mmmsca", folder / "nnunet_mmmsca", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "nnunet_mmmsca.pth", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def as_wheel(checkout):
    call(sys.executable, "-m", "build", "--no-isolation", checkout)
    return list(checkout.glob("dist/*.whl"))


def as_git_url(checkout):
    for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test@invalid", "commit", "-m."]):
        call("git", *command, cwd=checkout)
    return [f"git+{checkout.as_uri()}"]


def as_editable(checkout):
    return ["--editable", checkout]


@pytest.mark.parametrize("source", [as_wheel, as_git_url, as_editable])
def test_the_trainer_is_found_beside_an_editable_nnunet_which_stays_untouched(source, checkout, tmp_path):
    venv.create(tmp_path / "env")
    python, site = tmp_path / "env/bin/python", next(tmp_path.glob("env/lib/*/site-packages"))
    nnunet = shutil.copytree(nnunetv2.__path__[0], tmp_path / "nnUNet" / "nnunetv2")
    (site / "zz_borrowed.pth").write_text(f"{nnunet.parent}\n{sysconfig.get_path('purelib')}\n")
    before = snapshot(site), snapshot(nnunet)

    pip = (python, "-m", "pip")
    call(*pip, "install", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", *source(checkout))
    found = call(python, "-c", FIND, cwd=tmp_path).splitlines()[-1]
    ours = checkout if source is as_editable else site
    assert found == f"{nnunet / '__init__.py'} {ours / 'nnunet_mmmsca' / '__init__.py'}"
    assert (ours / "nnunet_mmmsca/report/templates/report.html").exists()

    call(*pip, "uninstall", "--yes", "nnunet-mmmsca", cwd=tmp_path)
    assert (snapshot(site), snapshot(nnunet)) == before
    assert call(python, "-c", "import os; print(os.getenv('nnUNet_extTrainer'))") == "None\n"


def test_the_users_own_trainer_folders_stay_first_and_ours_is_added_once():
    show = (sys.executable, "-c", "import os; print(os.environ['nnUNet_extTrainer'], end='')")
    value = call(*show, nnUNet_extTrainer="mine")
    assert value.split(os.pathsep) == ["mine", discovery.SEARCH_PATH]
    assert call(*show, nnUNet_extTrainer=value) == value


def test_help_imports_nothing_heavy():
    imported = {
        line.split("|")[-1].strip() for line in run("mmsca", "study", "-h", PYTHONPROFILEIMPORTTIME="1").splitlines()
    }
    assert "argparse" in imported and not imported & {"torch", "nnunetv2", "numpy"}


def test_doctor_names_the_nnunet_in_use_and_our_trainers(mmsca):
    output = mmsca("doctor")
    assert nnunetv2.__path__[0] in output and "MMSCATrainer_noGAF" in output and "No problems" in output


def test_doctor_says_when_the_start_up_hook_did_not_run(mmsca, monkeypatch):
    monkeypatch.delenv("nnUNet_extTrainer")
    assert "nnunet_mmmsca.pth" in mmsca("doctor", fails=True)


def test_doctor_finds_a_trainer_that_shadows_ours(mmsca, monkeypatch, tmp_path):
    (tmp_path / "old_copy.py").write_text(
        "from nnunet_mmmsca.training.trainers import StockTrainer\nclass MMSCATrainer(StockTrainer): ..."
    )
    monkeypatch.setenv("nnUNet_extTrainer", f"{tmp_path}{os.pathsep}{discovery.SEARCH_PATH}")
    assert "another MMSCATrainer first, in the module old_copy" in mmsca("doctor", fails=True)


def test_the_example_under_each_command_parses(capsys):
    for command in re.findall(r"^    (\w+)", build_parser().format_help(), re.MULTILINE):
        with pytest.raises(SystemExit):
            build_parser().parse_args([command, "--help"])
        example = capsys.readouterr().out.partition("Example: mmsca")[2]
        assert build_parser().parse_args(example.split()).run.__name__ == command
