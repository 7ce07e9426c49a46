"""Imports go one way, and each stored thing has one owner."""

import re

import pytest

from helpers import ROOT

PACKAGE = ROOT / "nnunet_mmmsca"
ORDER = "utils network nnunet brats training scoring postprocessing inference report study bench cli".split()  # noqa: SIM905


def test_no_package_imports_a_later_one():
    assert {folder.name for folder in PACKAGE.glob("[!_]*/") if any(folder.glob("*.py"))} == {*ORDER, "discovery"}
    for place, package in enumerate(ORDER):
        sources = [file.read_text("utf-8") for file in (PACKAGE / package).rglob("*.py")]
        imported = {name for source in sources for name in re.findall(r"nnunet_mmmsca(?:\.| import )(\w+)", source)}
        assert not imported & set(ORDER[place + 1 :]), package


@pytest.mark.parametrize(
    ("pattern", "owner"),
    [
        (r'"[^"\n ]*fold_[{*"]', "nnunet/folders.py"),
        (r'\("__"\)|\}__\{', "nnunet/folders.py"),
        (r'"(summary|debug|set_aside|subsets|setups).json"|"checkpoint_[{*]', "nnunet/folders.py"),
        (r"(?<!self)(?<!cls)\._[a-z]|import _[a-zA-Z]", "training/upstream.py"),
        (r"def build_network_architecture", "training/engine/trainer.py"),
    ],
)
def test_only_its_owner_knows(pattern, owner):
    knowing = [file for file in PACKAGE.rglob("*.py") if re.search(pattern, file.read_text("utf-8"))]
    assert knowing == [PACKAGE / owner]


def test_each_message_on_the_troubleshooting_page_is_in_the_source():
    source = re.sub(r'"\s+f?"', "", "".join(file.read_text("utf-8") for file in PACKAGE.rglob("*.py")))
    messages = re.findall(r"^\| `([^`]+)`", (ROOT / "docs/troubleshooting.md").read_text("utf-8"), re.MULTILINE)
    assert messages and [message for message in messages if message not in source] == []
