"""Small SVG charts. The same data always gives the same text, so a test can compare them."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

from benchmarks.harness.job import is_ours
from benchmarks.harness.tables import number

WIDTH, ROW = 640, 22
OURS, PEER = "#0072b2", "#999999"
COLOURS = (OURS, "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9")


class Chart(NamedTuple):
    title: str
    svg: str


def bars(title: str, values: Mapping[str, float]) -> Chart | None:
    """A bar for each system, from zero."""
    if not values:
        return None
    shapes, left = [], 170
    for row, (system, value) in enumerate(values.items()):
        y, length = 32 + row * ROW, (WIDTH - left - 60) * value / max(values.values())
        colour = OURS if is_ours(system) else PEER
        shapes.append(f'<rect x="{left}" y="{y}" width="{length:.1f}" height="16" fill="{colour}"/>')
        shapes += [_text(left - 8, y + 12, system, "end"), _text(left + length + 6, y + 12, number(value))]
    return _chart(title, 40 + len(values) * ROW, shapes)


def lines(
    title: str, curves: Mapping[str, Sequence[float]], x: Sequence[float] = (), across: str = "step"
) -> Chart | None:
    """A line for each curve, over `x` or else 1, 2 and so on. All but the first are dashed, as they may coincide."""
    if not curves:
        return None
    left, right, top, bottom = 60, WIDTH - 160, 36, 236
    x = x or range(1, max(map(len, curves.values())) + 1)
    low, high = min(map(min, curves.values())), max(map(max, curves.values()))
    shapes = [_text((left + right) / 2, bottom + 18, across, "middle")]
    shapes += [_text(left, bottom + 18, f"{x[0]:,}"), _text(right, bottom + 18, f"{x[-1]:,}", "end")]
    for quarter in range(5):
        y = bottom - (bottom - top) * quarter / 4
        shapes.append(f'<path d="M{left} {y:g}H{right}" stroke="#ddd"/>')
        shapes.append(_text(left - 8, y + 4, number(low + (high - low) * quarter / 4), "end"))
    columns = [left + (right - left) * (value - x[0]) / (x[-1] - x[0] or 1) for value in x]
    for row, (name, curve) in enumerate(curves.items()):
        heights = (bottom - (bottom - top) * (value - low) / (high - low or 1) for value in curve)
        points = " ".join(f"{column:.1f},{y:.1f}" for column, y in zip(columns, heights, strict=False))
        style = f'fill="none" stroke="{COLOURS[row % len(COLOURS)]}" stroke-width="2"'
        style += ' stroke-dasharray="5 4"' * (row > 0)
        shapes += [f'<polyline points="{points}" {style}/>', f'<path d="M{right + 12} {top + row * ROW}h23" {style}/>']
        shapes.append(_text(right + 42, top + row * ROW + 4, name))
    return _chart(title, bottom + 30, shapes)


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(text)}</text>'


def _chart(title: str, height: int, shapes: list[str]) -> Chart:
    size = f'width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    heading = f'<text x="12" y="20" font-weight="bold">{escape(title)}</text>'
    return Chart(
        title, "\n".join([opening, '<rect width="100%" height="100%" fill="#fff"/>', heading, *shapes, "</svg>\n"])
    )
