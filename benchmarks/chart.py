"""Draws the README's chart from the JSON of `surefoot bench knn`.

python benchmarks/chart.py docs/headline.json > docs/headline.svg
"""

import json
import sys
from html import escape
from pathlib import Path

WIDTH, LABELS, BARS, ROW, TOP = 760, 150, 440, 30, 58
OURS, THEIRS = "#1a7f64", "#9aa4ae"


def text(x, y, words, extra=""):
    return f'<text x="{x:.0f}" y="{y}" {extra}>{escape(words)}</text>'


def chart(result):
    entries = sorted(result["surefoot"] + result["peers"], key=lambda entry: entry["seconds"])
    height = TOP + ROW * len(entries) + 10
    title = "{rows:,} x {dims}, {queries:,} queries, k={k}".format(**result)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}"'
        ' font-family="sans-serif" font-size="14" fill="#1f2328">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        text(12, 24, title, 'font-weight="bold"'),
        text(12, 43, f"{result['surefoot'][0]['device']['model']}; shorter is better"),
    ]
    for i, entry in enumerate(entries):
        y, length = TOP + ROW * i, BARS * entry["seconds"] / entries[-1]["seconds"]
        colour = OURS if "device" in entry else THEIRS
        figures = f"{entry['seconds'] * 1e3:,.0f} ms, {entry['wrong']:.1%} wrong"
        lines += [
            text(LABELS - 8, y + 16, entry["contender"], 'text-anchor="end"'),
            f'<rect x="{LABELS}" y="{y}" width="{length:.1f}" height="22" fill="{colour}"/>',
            text(LABELS + length + 8, y + 16, figures),
        ]
    return "\n".join([*lines, "</svg>"])


if __name__ == "__main__":
    print(chart(json.loads(Path(sys.argv[1]).read_text())["results"][0]))
