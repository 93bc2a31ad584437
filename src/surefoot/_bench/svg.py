"""What the benchmarks' charts share."""

from collections.abc import Iterable
from html import escape


def document(width: int, height: int, marks: Iterable[str]) -> str:
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
        ' font-family="sans-serif" fill="#1f2328"><rect width="100%" height="100%" fill="white"/>'
    )
    return "\n".join([head, *marks, "</svg>", ""])


def text(x: float, y: float, words: str, anchor: str = "middle", size: int = 11) -> str:
    place = f'x="{x:g}" y="{y:g}" text-anchor="{anchor}" font-size="{size}"'
    # XML cannot hold control characters, nor the surrogates of a file's undecodable name.
    legible = "".join(each if each.isprintable() else "\ufffd" for each in words)
    return f"<text {place}>{escape(legible)}</text>"


def short(number: float) -> str:
    unit, suffix = (10**6, "M") if number >= 10**6 else (1000, "k") if number >= 1000 else (1, "")
    return f"{number / unit:g}{suffix}"
