"""Compared methods as a figure: their learning curves, and their success by split."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter

from llarp.common.markup import one_line
from llarp.evaluation import fonts
from llarp.evaluation.report.tables import MARK, Compared, columns_of, measure_of, measures_of
from llarp_base.errors import InputError

_CHARACTERS_PER_INCH = 14
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def as_figure(methods: Sequence[Compared], suffix: str) -> bytes:
    has_curves = any(method["curve"] for method in methods)
    names = list(map(_legend_entry, methods))
    conditions = one_line(methods[0]["notes"][0])
    families = _font_families([*names, conditions, *map(one_line, columns_of(methods))])
    with matplotlib.rc_context(_STYLE | {"font.family": families}):
        figure = Figure(figsize=(11 if has_curves else 7, 4.2), layout="constrained")
        measures = measures_of(methods)
        widths = [2] * has_curves + [3] * len(measures)
        panels = list(figure.subplots(1, len(widths), squeeze=False, width_ratios=widths)[0])
        if has_curves:
            draw_curves(panels.pop(0), methods)
        for axes, measure in zip(panels, measures, strict=True):
            _draw_bars(axes, methods, measure)
        # Given with their handles, even names that begin with an underscore are listed.
        handles = [Patch(facecolor=f"C{number}") for number in range(len(methods))]
        per_line = max(1, int(_CHARACTERS_PER_INCH * figure.get_figwidth()) // (max(map(len, names)) + 6))
        figure.legend(handles, names, loc="outside upper center", ncols=per_line, frameon=False)
        figure.supxlabel(conditions, fontsize=8, color="0.4")
        content = io.BytesIO()
        # A long name widens the figure, and is not cut off.
        figure.savefig(content, format=suffix, dpi=150, bbox_inches="tight", metadata={"Subject": MARK})
    return content.getvalue()


def _legend_entry(method: Compared) -> str:
    seeds = f"{method['seeds']} seed{'s' * (method['seeds'] > 1)}"
    return f"{one_line(method['name'])} ({', '.join([seeds, *method['marks']])})"


def _font_families(texts: Sequence[str]) -> list[str]:
    """matplotlib takes each character from the first of them that has it."""
    families = [fonts.USUAL]
    for text in texts:
        for character in text:
            if (font := fonts.font_for(character)) is None:
                raise InputError(
                    f"no installed font has {character!r}, of {text!r}. Install one, such as Noto Sans, and "
                    f"delete the list of fonts in {matplotlib.get_cachedir()}. Or give other names=, or "
                    "write an .html file, which shows any script."
                )
            families.append(font.name)
    return list(dict.fromkeys(families))


def draw_curves(axes: Any, methods: Sequence[Compared]) -> list[Any]:
    """The mean over seeds, in a band from the lowest to the highest. Returns the lines."""
    scale, label, limits = _axis(methods[0]["measure"])
    lines = []
    for number, method in enumerate(methods):
        if method["curve"]:
            steps, mean, lowest, highest = np.array(method["curve"]).T
            lines += axes.plot(steps, scale * mean, color=f"C{number}", marker="o" * (len(steps) == 1))
            axes.fill_between(
                steps, scale * lowest, scale * highest, color=f"C{number}", alpha=0.2, linewidth=0
            )
    axes.set(xlabel="environment steps", ylabel=label.format(" while training"), ylim=limits)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return lines


def _axis(measure: str) -> tuple[int, str, tuple[int, int] | None]:
    """What a score is multiplied by, its label, and its limits."""
    return (100, "success{} (%)", (0, 102)) if measure == "success" else (1, "return{}", None)


def _draw_bars(axes: Any, methods: Sequence[Compared], measure: str) -> None:
    columns = [name for name in columns_of(methods) if measure_of(name, methods) == measure]
    width = 0.8 / len(methods)
    scale, label, limits = _axis(measure)
    for number, method in enumerate(methods):
        scored = [(n, method["scores"][name]) for n, name in enumerate(columns) if name in method["scores"]]
        place, mean, low, high = np.reshape([(n, s[measure], *s["ci95"]) for n, s in scored], (-1, 4)).T
        place = place - 0.4 + (number + 0.5) * width
        errors = scale * np.abs([mean - low, high - mean])
        axes.bar(place, scale * mean, width, yerr=errors, color=f"C{number}", error_kw={"lw": 0.7})
    labels = [one_line(name).replace("_", " ") for name in columns]
    axes.set_xticks(range(len(columns)), labels, rotation=35, ha="right", rotation_mode="anchor")
    axes.set(ylabel=label.format(", with a 95% interval"), ylim=limits)
