"""Data flows one way, and so do imports."""

import re

from helpers import ROOT

ORDER = ["network", "brats", "training", "inference", "evaluation", "scoring", "report", "study", "bench", "cli"]


def test_no_package_imports_a_later_one():
    for place, package in enumerate(ORDER):
        sources = [file.read_text("utf-8") for file in (ROOT / "nnunet_mmmsca" / package).rglob("*.py")]
        imported = {name for source in sources for name in re.findall(r"nnunet_mmmsca(?:\.| import )(\w+)", source)}
        assert sources and not imported & set(ORDER[place + 1 :]), package
