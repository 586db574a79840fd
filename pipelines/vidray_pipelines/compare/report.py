"""Formatting a comparison of selectors as a table and as a plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vidray.metrics.intervals import Estimate


@dataclass(frozen=True)
class SelectorResult:
    """One selector's accuracy in percent, overall and `by_length` of the video."""

    selector: str
    accuracy: Estimate
    gain: Estimate
    """`accuracy` minus the `uniform` selector's on the same questions, in percentage points."""
    by_length: dict[str, float]
    latency_seconds: float | None
    """The median latency of a question about an indexed video, with the feature cache disabled.
    None if every timed question failed."""
    predictions: str
    failures: dict[str, str]
    """The error of each sample that failed, by id. `accuracy` counts these samples as wrong."""


def format_markdown_table(results: Sequence[SelectorResult]) -> str:
    """Return a Markdown table with one row per selector in `results`."""
    rows = [
        ["selector", "accuracy (95%)", "gain over uniform (95%)", *results[0].by_length, "latency"]
    ]
    for result in results:
        latency_text = "-" if result.latency_seconds is None else f"{result.latency_seconds:.2f} s"
        score_cells = [f"{result.accuracy:.1f}", f"{result.gain:+.1f}"]
        score_cells += [f"{accuracy:.1f}" for accuracy in result.by_length.values()]
        rows.append([result.selector, *score_cells, latency_text])
    if any(result.failures for result in results):
        rows[0].append("failed")
        for row, result in zip(rows[1:], results, strict=True):
            row.append(str(len(result.failures)))
    column_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in column_widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, column_widths))} |" for row in rows)


def save_plot(results: Sequence[SelectorResult], path: Path) -> None:
    """Plot each selector's gain and its accuracy by video length, and save the image to `path`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    gain_axes, length_axes = figure.subplots(1, 2)
    length_labels = [bucket.replace("_", " ") for bucket in results[0].by_length]
    bar_width = 0.8 / len(results)
    for result_index, result in enumerate(results):
        gain, color = result.gain, f"C{result_index}"
        gain_axes.plot([gain.low, gain.high], [result.selector] * 2, color=color)
        gain_axes.plot(gain.value, result.selector, "o", color=color)
        bar_positions = np.arange(len(length_labels)) - 0.4 + (result_index + 0.5) * bar_width
        accuracies = list(result.by_length.values())
        length_axes.bar(bar_positions, accuracies, bar_width, label=result.selector)
    gain_axes.axvline(0, color="grey", linewidth=0.8)
    gain_axes.invert_yaxis()
    gain_axes.set_xlabel("points of accuracy over uniform, with 95% intervals")
    length_axes.set_xticks(range(len(length_labels)), length_labels)
    length_axes.set(xlabel="video length", ylabel="accuracy, %")
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=120)
