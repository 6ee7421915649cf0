#!/usr/bin/env python3
"""Turn the output of compare.py into a chart of speed-ups, and print it as a table."""

import argparse
import math
import re
import statistics
import sys
from dataclasses import dataclass
from html import escape
from itertools import chain, groupby
from pathlib import Path

ROW = re.compile(r"(\S+)\s+(\S+)\s+ms: (.*) ours ([\d.]+)\s+speed-up ([\d.]+)")
LINE_HEIGHT = 15
ORIGIN = 290
DOUBLING = 90
TICKS = (0.5, 1, 2, 4, 8)


@dataclass
class Row:
    group: str
    name: str
    peer: str
    peer_ms: float
    ms: float
    speed_up: float

    @property
    def is_bf16(self) -> bool:
        return self.name.endswith("-bf16")

    @property
    def workload(self) -> str:
        return self.name.removesuffix("-f32").removesuffix("-bf16")


def read(text: str) -> list[Row]:
    rows = []
    for group, name, peers, ms, speed_up in ROW.findall(text):
        words = peers.split()
        peer_ms, peer = min(zip(map(float, words[1::2]), words[::2]))
        rows.append(Row(group, name, peer, peer_ms, float(ms), float(speed_up)))
    return rows


def groups(rows: list[Row]) -> list[tuple[str, float, list[Row]]]:
    lists = [(group, list(own)) for group, own in groupby(rows, lambda row: row.group)]
    return [(group, statistics.geometric_mean(row.speed_up for row in own), own) for group, own in lists]


def position(speed_up: float) -> float:
    """Beyond the last tick a bar is cut."""
    return ORIGIN + DOUBLING * math.log2(min(max(speed_up, TICKS[0]), TICKS[-1]))


def chart(rows: list[Row]) -> str:
    parts, y = [], 3 * LINE_HEIGHT
    for group, mean, own in groups(rows):
        y += LINE_HEIGHT + 6
        parts.append(f'<text x="10" y="{y}" font-weight="bold">{escape(group)}: {mean:.2f}</text>')
        for row in own:
            y += LINE_HEIGHT
            left, right = sorted([ORIGIN, position(row.speed_up)])
            colour = "#c0392b" if row.speed_up < 1 else "#9ec5e8" if row.is_bf16 else "#1f6fb2"
            parts += [
                f'<text x="20" y="{y}">{escape(row.name)}</text>',
                f'<rect x="{left:.0f}" y="{y - 10}" width="{right - left:.0f}" height="11" fill="{colour}"/>',
                f'<text x="{right + 4:.0f}" y="{y}">{row.speed_up:.2f}</text>',
            ]
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="620" height="{y + 12}" font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20" font-size="14">Speed-up over the fastest peer</text>',
    ]
    for tick in TICKS:
        x = position(tick)
        head.append(f'<path d="M{x:.0f} 48V{y + 4}" stroke="{"#555" if tick == 1 else "#ddd"}"/>')
        head.append(f'<text x="{x:.0f}" y="42" text-anchor="middle">{tick}×</text>')
    return "\n".join([*head, *parts, "</svg>\n"])


def table(rows: list[Row]) -> str:
    """A line has each type of a workload."""
    kinds = sorted({row.is_bf16 for row in rows})
    titles = [[f"{'bf16' if is_bf16 else 'f32'}: ours, ms", "Fastest peer", "Speed-up"] for is_bf16 in kinds]
    lines = [["Workload", *chain.from_iterable(titles)]]
    lines.append(["---"] * len(lines[0]))
    for group, _, own in groups(rows):
        types = [{row.workload: row for row in own if row.is_bf16 == is_bf16} for is_bf16 in kinds]
        lines.append([f"**{group}**"])
        for named in types:
            speed_ups = [row.speed_up for row in named.values()]
            lines[-1] += ["", "", f"**{statistics.geometric_mean(speed_ups):.2f}**" if speed_ups else ""]
        for name in dict.fromkeys(row.workload for row in own):
            lines.append([name, *chain.from_iterable(cells(named.get(name)) for named in types)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cells(row: Row | None) -> list[str]:
    return [f"{row.ms:.3g}", f"{row.peer_ms:.4g}, {row.peer}", f"{row.speed_up:.2f}"] if row else [""] * 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    target = parser.parse_args().chart
    rows = read(sys.stdin.read())
    if not rows:
        parser.error("standard input has no line with a speed-up")
    target.write_text(chart(rows), encoding="utf-8")
    print(table(rows))


if __name__ == "__main__":
    main()
