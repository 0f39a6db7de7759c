"""The margin plot, as inline SVG: a row per requirement and a mark per measured check."""

import math
from collections.abc import Iterator

from greenproof.records.runs import Check
from greenproof.records.specification import REQUIREMENTS, requirement
from greenproof.support.text import hypertext

_WIDTH, _LEFT, _RIGHT, _TOP, _ROW = 900, 320, 810, 30, 26
_TICKS = {-3: "≤ 0.1%", -2: "1%", -1: "10%", 0: "limit", 1: "10×", 2: "≥ 100×"}
_LOW, _HIGH = min(_TICKS), max(_TICKS)


def share_in_words(share: float) -> str:
    if share > 1e300:
        return "∞"
    return f"{share:.3g}×" if share >= 10 else f"{share:.0%}" if share >= 0.1 else f"{share:.1%}"


def _x(share: float) -> float:
    decade = math.log10(min(max(share, 10.0**_LOW), 10.0**_HIGH))
    return round(_LEFT + (decade - _LOW) / (_HIGH - _LOW) * (_RIGHT - _LEFT), 1)


def _mark(check: Check, share: float, y: int) -> str:
    """Shape as well as colour tells a miss from a pass."""
    title = f"<title>{hypertext(check.id)}: {share_in_words(share)}, {check.status}</title>"
    if check.status == "pass":
        return f'<circle class="pass" cx="{_x(share)}" cy="{y}" r="4">{title}</circle>'
    return f'<path class="{check.status}" d="M{_x(share)} {y - 7}l7 7-7 7-7-7z">{title}</path>'


def _row(number: str, measured: list[tuple[Check, float]], y: int) -> Iterator[str]:
    title = requirement(number).title
    worst = share_in_words(max(share for _, share in measured))
    yield f'<text x="0" y="{y + 4}">{hypertext(f"{number} {title}")}</text>'
    yield f'<path class="grid" d="M{_LEFT} {y}H{_RIGHT}"/>'
    yield from (_mark(check, share, y) for check, share in measured)
    yield f'<text x="{_WIDTH}" y="{y + 4}" text-anchor="end">{worst}</text>'


def margins(checks: list[Check]) -> str | None:
    rows: dict[str, list[tuple[Check, float]]] = {number: [] for number in REQUIREMENTS}
    for check in checks:
        if (share := check.share) is not None:
            rows.setdefault(check.requirement, []).append((check, share))
    if not (rows := {number: measured for number, measured in rows.items() if measured}):
        return None
    height = _TOP + _ROW * len(rows)
    parts = [
        f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="Share of each limit used">',
        f'<text x="{_WIDTH}" y="14" text-anchor="end">worst</text>',
    ]
    for decade, label in _TICKS.items():
        x, kind = _x(10.0**decade), "grid" if decade else "limit"
        parts.append(f'<text x="{x}" y="14" text-anchor="middle">{label}</text>')
        parts.append(f'<path class="{kind}" d="M{x} 22V{height}"/>')
    for place, (number, measured) in enumerate(rows.items()):
        parts += _row(number, measured, _TOP + _ROW * place + _ROW // 2)
    return "\n".join([*parts, "</svg>"])
