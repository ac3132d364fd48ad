"""Charts, as SVG data URIs. Lines differ in dash and marker as well as colour, and no user's text is drawn."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from cbmflow.report.thumbnails import data_uri

_STYLE = {
    "font.size": 9,
    "font.family": "sans-serif",
    "svg.fonttype": "none",
    "svg.hashsalt": "cbmflow",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e4e7ec",
    "legend.frameon": False,
    "lines.markersize": 4,
}
_OURS = {"color": "#2166ac", "linestyle": "-", "marker": "o"}
_CHANCE = {"color": "#566073", "linestyle": "--", "marker": "x"}
_CONTROLS = {
    "sparse": {"color": "#4d7c3a", "linestyle": "-.", "marker": "s"},
    "random": _CHANCE,
    "words": {"color": "#c6402f", "linestyle": ":", "marker": "^"},
}


@contextmanager
def styled() -> Iterator[None]:
    """Draw the same whatever the user's matplotlibrc says."""
    with matplotlib.style.context(["default", _STYLE]):
        yield


def _axes(width: float, height: float, xlabel: str, ylabel: str = "") -> Axes:
    return Figure(figsize=(width, height), layout="constrained").add_subplot(xlabel=xlabel, ylabel=ylabel)


def _one_of_many(width: float, height: float, box: tuple[float, float, float, float], xlabel: str) -> Axes:
    """Fixed margins halve the time that it takes to draw."""
    return Figure(figsize=(width, height)).add_axes(box, xlabel=xlabel)


def _uri(axes: Axes) -> str:
    out = io.BytesIO()
    figure = axes.get_figure(root=True)
    assert figure
    figure.savefig(out, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return data_uri("svg+xml", out.getvalue())


def _plot(axes: Axes, x: Sequence[float], y: Sequence[float], style: Mapping[str, Any], label: str = "") -> None:
    axes.plot(x, y, label=label, **style)


def sparsity(audit: Mapping[str, Any], names: Mapping[str, str]) -> str:
    axes = _axes(5.6, 3.4, "concepts per class", "validation accuracy")
    lines = [("This model", audit["curve"], _OURS)]
    lines += [(names[b["name"]], b["curve"], _CONTROLS[b["name"]]) for b in audit["baselines"] if b["curve"]]
    for label, curve, style in lines:
        points = [point for point in curve if point["nec"] > 0]
        _plot(axes, [point["nec"] for point in points], [point["accuracy"] for point in points], style, label)
    axes.axvline(audit["nec"], color="black", linewidth=0.8)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlim(left=0)
    axes.legend(loc="lower right")
    return _uri(axes)


def calibration(bins: Sequence[Mapping[str, Any]]) -> str:
    axes = _axes(4.2, 3.4, "how sure the model is", "how often it is right")
    _plot(axes, [0, 1], [0, 1], _CHANCE | {"marker": ""}, "perfect")
    scores = [b["accuracy"] for b in bins]
    spread = [[abs(score[end] - score["value"]) for score in scores] for end in ("low", "high")]
    axes.errorbar(
        [b["confidence"] for b in bins],
        [s["value"] for s in scores],
        spread,
        fmt="o",
        color="#2166ac",
        label="this model",
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="upper left")
    return _uri(axes)


def dependence(sweep: Mapping[str, Any]) -> str:
    axes = _one_of_many(2.6, 1.7, (0.22, 0.26, 0.75, 0.7), "activation")
    _plot(axes, sweep["activations"], sweep["probabilities"], _OURS | {"marker": ""})
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _uri(axes)


def curve(curves: Mapping[str, Any], kind: str) -> str:
    """`kind` is deletion or insertion."""
    axes = _one_of_many(2.9, 2.2, (0.24, 0.2, 0.7, 0.68), "regions hidden" if kind == "deletion" else "regions shown")
    axes.set_ylabel("log-odds")
    _plot(axes, curves["shares"], curves[kind], _OURS, "LIME's order")
    _plot(axes, curves["shares"], curves[f"random_{kind}"], _CHANCE, "random")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="lower center", bbox_to_anchor=(0.45, 0.97), ncols=2, columnspacing=1, fontsize=8)
    return _uri(axes)
