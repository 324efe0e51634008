#!/usr/bin/env python3
"""Draw the README's chart from two files of figures, each written by `compare.py --save` or `--save-against`.

chart.py ferrox.json xla.json > docs/speed.svg
"""

import argparse
import json
import math
import statistics
from collections.abc import Iterator
from html import escape
from pathlib import Path

PANELS = [("cold_s", "Time to the first result", "#2f81f7"), ("run_s", "Time of each later call", "#d1700f")]
WIDTH, TOP, ROW = 800, 58, 22
NAMES, PANEL, GUTTER = 140, 270, 60
# An image cannot tell the colour of the page behind it, and this grey has the same contrast with white and with black.
INK = "#737c87"


def ratios(ours: dict, theirs: dict, key: str) -> dict[str, float]:
    return {name: theirs[name][key] / ours[name][key] for name in ours}


def text(x: float, y: float, words: str, anchor: str = "start", bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{weight}>{escape(words)}</text>'


def middle(row: int, rows: int) -> float:
    """The last row, the mean, stands apart."""
    return TOP + ROW * (row + (1.0 if row == rows - 1 else 0.5))


def panel(left: float, title: str, colour: str, values: list[float]) -> Iterator[str]:
    """Bars on a logarithmic scale that start at 1, so a loss points to the left."""
    low, high = math.log10(min(1, *values)), math.log10(max(2, *values))

    def place(value: float) -> float:
        return left + PANEL * (math.log10(value) - low) / (high - low)

    yield text(left, 20, title, bold=True)
    bottom = middle(len(values) - 1, len(values)) + ROW / 2
    for tick in (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000):
        if low <= math.log10(tick) <= high:
            opacity = 1 if tick == 1 else 0.25
            yield f'<path d="M{place(tick):.1f} {TOP - 4}V{bottom:.1f}" stroke="{INK}" opacity="{opacity}"/>'
            yield text(place(tick), TOP - 10, f"{tick:g}x", "middle")
    for row, value in enumerate(values):
        y, (start, end) = middle(row, len(values)), sorted([place(1), place(value)])
        yield f'<rect x="{start:.1f}" y="{y - 7:.1f}" width="{end - start:.1f}" height="14" fill="{colour}"/>'
        yield text(end + 5, y + 4.5, f"{value:.{0 if value >= 10 else 1}f}x", bold=row == len(values) - 1)


def draw(ours: dict, theirs: dict) -> Iterator[str]:
    names = sorted(ours, key=ratios(ours, theirs, "run_s").__getitem__, reverse=True)
    rows, any_record = len(names) + 1, ours[names[0]]
    height = round(middle(rows - 1, rows) + 2 * ROW)
    caption = f"XLA's time over Ferrox's; longer is better. {any_record['device']}, jax {any_record['jax']}."
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" '
        f'role="img" font-family="system-ui, sans-serif" font-size="13" fill="{INK}">'
    )
    yield f"<title>{escape(caption)}</title>"
    for row, name in enumerate([*names, "Geometric mean"]):
        yield text(NAMES - 10, middle(row, rows) + 4.5, name, "end", bold=row == rows - 1)
    for column, (key, title, colour) in enumerate(PANELS):
        values = list(map(ratios(ours, theirs, key).__getitem__, names))
        yield from panel(NAMES + column * (PANEL + GUTTER), title, colour, [*values, statistics.geometric_mean(values)])
    yield text(NAMES, height - 10, caption)
    yield "</svg>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ferrox", type=Path)
    parser.add_argument("xla", type=Path)
    cli = parser.parse_args()
    ours, theirs = (json.loads(path.read_text()) for path in (cli.ferrox, cli.xla))
    lacking = [name for name in ours if not all("run_s" in side.get(name, {}) for side in (ours, theirs))]
    if lacking or not ours:
        parser.error(f"there are no figures for {', '.join(lacking) or 'any workload'}")
    print(*draw(ours, theirs), sep="\n")


if __name__ == "__main__":
    main()
