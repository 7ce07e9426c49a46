"""What the figures share: their style, and their files."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

WIDTH_INCHES = 8.5
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "text.parse_math": False,  # A name may hold dollar signs.
    "svg.fonttype": "none",
    "svg.hashsalt": "mmsca",
    "pdf.fonttype": 42,
}
# Grey for the baseline, then Okabe and Ito's colours, which colour-blind readers can tell apart, then some spares.
_COLOURS = (
    "#555555",
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#000000",
    "#882255",
    "#999933",
    "#332288",
    "#44aa99",
    "#aa4499",
)


@dataclass(frozen=True)
class Picture:
    name: str
    title: str
    caption: str
    svg: bytes
    pdf: bytes

    @classmethod
    def of(cls, figure: Figure, name: str, title: str, caption: str) -> "Picture":
        svg, pdf = io.BytesIO(), io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
        figure.set_layout_engine("none")  # Laying out is most of the work, and has been done.
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        return cls(name, title, caption, svg.getvalue(), pdf.getvalue())

    @property
    def data_uri(self) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(self.svg).decode()


def style() -> Any:
    """A context in which neither the user's matplotlibrc nor nnU-Net's own plots have a say."""
    return matplotlib.style.context(["default", STYLE])


def colours(names: Sequence[str]) -> dict[str, str]:
    return {name: _COLOURS[index % len(_COLOURS)] for index, name in enumerate(names)}


def panels(titles: Sequence[str], *, height: float = 2.7, share: bool = True) -> tuple[Figure, list[Axes]]:
    """One titled panel each, at most four in a row."""
    columns = min(len(titles), 4)
    rows = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(WIDTH_INCHES, height * rows))
    axes = list(figure.subplots(rows, columns, squeeze=False, sharey=share).flat)
    for unused in axes[len(titles) :]:
        unused.remove()
    for panel, title in zip(axes, titles, strict=False):
        panel.set_title(title)
    return figure, axes[: len(titles)]


def add_legend(figure: Figure, entries: dict[str, str]) -> None:
    handles = [Line2D([], [], color=colour, linewidth=3) for colour in entries.values()]
    figure.legend(handles, list(entries), loc="outside lower left", ncols=4 if max(map(len, entries)) < 28 else 1)
