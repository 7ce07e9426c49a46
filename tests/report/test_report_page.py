"""The report's files, with names that could be taken for markup, and its page in a browser."""

import shutil
from xml.etree import ElementTree

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from nnunet_mmmsca.report.compare import compare

from results_folders import mask, write_model

CASES = ["<b>x", "=1+1", "a_b&c", "$x^$|"]  # A file name cannot hold the slash of "</b>".
MODEL = "<i>a_b&c%"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    root = tmp_path_factory.mktemp("page")
    folds = {0: CASES}
    models = (
        write_model(root, "A", mask(oedema=30), folds=folds),
        write_model(root, MODEL, mask(enhancing=0), folds=folds),
    )
    return compare(models, root / "report").path.parent


def test_names_stay_text_in_the_spreadsheet_markdown_latex_and_figures(report):
    assert set(pd.read_csv(report / "cases.csv")["case"]) == {"<b>x", "'=1+1", "a_b&c", "$x^$|"}
    markdown = (report / "report.md").read_text()
    assert all(cell in markdown for cell in (r"| \<b\>x |", r"| a_b\&c |", r"| \$x^\$\| |"))
    latex = (report / "tables.tex").read_text()
    assert r"\textless{}i\textgreater{}a\_b\&c\%" in latex and MODEL not in latex and latex.isascii()
    texts = [text.strip() for text in ElementTree.parse(report / "figures" / "overlays.svg").getroot().itertext()]
    assert "Best: $x^$|" in texts and MODEL in texts


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.parametrize("width", [1280, 375])
def test_the_page_works_offline_fits_the_screen_and_sorts(report, tmp_path, width):
    alone = shutil.copy(report / "report.html", tmp_path / "report.html").as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests, errors = browser.new_page(viewport={"width": width, "height": 800}, offline=True), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(alone)

        def column(number):
            return page.locator(f"#cases td:nth-child({number})").all_text_contents()

        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("document.images.length >= 4 && [...document.images].every(image => image.naturalWidth)")
        assert page.locator("b, i").count() == 0 and set(column(1)) == set(CASES)
        assert page.locator("h1 + .verdict strong").text_content().startswith(f"This run of {MODEL} scored")
        for expected in (["0.0"] * 4 + ["374.0"] * 4, ["374.0"] * 4 + ["0.0"] * 4):
            page.get_by_role("button", name="HD95 ET").click()
            assert column(11) == expected
        assert requests == [alone] and errors == []
