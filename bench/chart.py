"""Results as a chart: the time of one update by each method, on each link."""

from pathlib import Path
from statistics import median
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.measure import Need
from bench.variants import Method, Setting, Variant

_COLOURS = {"product": "#1a66c2", "other": "#9aa3ad"}
_LINKS = {"At 1 Gbit/s": Setting(shaped=True), "On loopback": Setting()}

_Bars = dict[str, list[float]]


def draw(results: dict[str, Any], path: Path) -> bool:
    """Returns whether the run has anything to draw."""
    panels = {title: bars for title, link in _LINKS.items() if (bars := _bars(results, link))}
    if not panels:
        return False
    figure = Figure(figsize=(4.8 * len(panels), 3), layout="constrained")
    for axes, (title, bars) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        _panel(axes, title, bars)
    figure.suptitle(
        f"Milliseconds to update {results['workload']['bytes'] / 2**20:.0f} MiB: median, least and most. "
        "A delta changes 1.5%. Only WeightSync verifies.",
        fontsize=10,
    )
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bench"}):
        figure.savefig(path, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return True


def _bars(results: dict[str, Any], link: Setting) -> _Bars:
    """Slowest first, which is drawn lowest."""
    names = {method.value: Variant(method, link).value for method in Method}
    names |= {"Sparse": Need.SPARSE.value} if link.shaped else {}
    bars = {
        label: [1e3 * update["seconds"] for update in results["series"][name]["warm"]]
        for label, name in names.items()
        if name in results["series"]
    }
    return dict(sorted(bars.items(), key=lambda bar: -median(bar[1])))


def _panel(axes: Axes, title: str, bars: _Bars) -> None:
    middles = [median(times) for times in bars.values()]
    below = [median(times) - min(times) for times in bars.values()]
    above = [max(times) - median(times) for times in bars.values()]
    colours = [_COLOURS["product" if label.startswith("WeightSync") else "other"] for label in bars]
    drawn = axes.barh(list(bars), middles, xerr=[below, above], color=colours, error_kw={"linewidth": 0.8})
    axes.bar_label(drawn, [f"{middle:,.0f}" for middle in middles], padding=4)
    axes.set_title(title, fontsize=10)
    axes.set_xticks([])
    axes.margins(x=0.18)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
