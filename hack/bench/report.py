"""The figures as a table, and as a chart."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, replace
from html import escape
from pathlib import Path

from bench.arena import Figure

_COLOURS = ("#0b6fb8", "#d1610a", "#2b8a3e")
_FLOOR = "#8a8f98"
_BACKGROUND = '<rect width="100%" height="100%" fill="white"/>'


def load(file: Path) -> list[Figure]:
    return [Figure(**fields) for fields in json.loads(file.read_text())] if file.exists() else []


def save(file: Path, figures: Sequence[Figure]) -> None:
    file.write_text(json.dumps([asdict(figure) for figure in figures], indent=1))


def updated(earlier: Sequence[Figure], figures: Sequence[Figure]) -> list[Figure]:
    """A figure that was measured again replaces the earlier one."""
    again = {(figure.row, figure.who) for figure in figures}
    return [*(figure for figure in earlier if (figure.row, figure.who) not in again), *figures]


def _by_row(figures: Sequence[Figure]) -> dict[str, dict[str, Figure]]:
    """With the median of each figure that was measured more than once."""
    runs: dict[Figure, list[float]] = {}
    for figure in figures:
        runs.setdefault(replace(figure, value=0), []).append(figure.value)
    rows: dict[str, dict[str, Figure]] = {}
    for figure, values in runs.items():
        rows.setdefault(figure.row, {})[figure.who] = replace(figure, value=statistics.median(values))
    return rows


def show(figure: Figure) -> str:
    value, unit = (
        (figure.value * 1000, "ms") if figure.unit == "s" and figure.value < 0.1 else (figure.value, figure.unit)
    )
    return f"{value:.0f} {unit}".strip() if value >= 100 else f"{value:.3g} {unit}".strip()


def table(figures: Sequence[Figure], contenders: Sequence[str]) -> str:
    lines = [["Scenario", "Floor", *contenders], ["---"] * (2 + len(contenders))]
    for row, found in _by_row(figures).items():
        floor = found.get("floor")
        cells = [
            show(found[who]) + (f" ({found[who].value / floor.value:.1f}x)" if floor and floor.value else "")
            if who in found
            else ""
            for who in contenders
        ]
        lines.append([row, show(floor) if floor else "", *cells])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def chart(figures: Sequence[Figure], contenders: Sequence[str]) -> str:
    """An SVG with a dot for each figure. The axes are logarithmic, because the figures span five decades."""
    colours = {"floor": _FLOOR} | dict(zip(contenders, _COLOURS, strict=False))
    left, width, parts, y = 430, 440, [], 24
    for index, (who, colour) in enumerate(colours.items()):
        parts += [_dot(left + 110 * index, y - 4, colour), _text(left + 110 * index + 10, y, who)]
    for unit, title in (("s", "Seconds"), ("MiB", "MiB"), ("millicores", "Millicores"), ("CPU ms", "CPU milliseconds")):
        if not (rows := _by_row([figure for figure in figures if figure.unit == unit and figure.value > 0])):
            continue
        values = [math.log10(figure.value) for found in rows.values() for figure in found.values()]
        low, high = math.floor(min(values)), math.floor(max(values)) + 1
        y += 36
        parts.append(_text(left - 32, y, f"{title}, less is better", 'text-anchor="end" font-weight="bold"'))
        for power in range(low, high + 1):
            x = left + width * (power - low) / (high - low)
            parts.append(f'<path d="M{x:.0f} {y + 6}v{20 * len(rows) + 4}" stroke="#ddd"/>')
            parts.append(_text(x, y, f"{10.0**power:g}", 'text-anchor="middle"'))
        for row, found in rows.items():
            y += 20
            parts += [
                _text(left - 32, y, row, 'text-anchor="end"'),
                f'<path d="M{left} {y - 4}h{width}" stroke="#eee"/>',
            ]
            for who in (who for who in colours if who in found):
                parts.append(
                    _dot(left + width * (math.log10(found[who].value) - low) / (high - low), y - 4, colours[who])
                )
    size = f'viewBox="0 0 {left + width + 30} {y + 20}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', _BACKGROUND, *parts, "</svg>\n"])


def _dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x:.0f}" cy="{y:.0f}" r="5" fill="{colour}" fill-opacity="0.85"/>'


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'
