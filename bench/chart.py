"""Draws the README's chart from the results of everything.py on an H100."""

import argparse
import statistics
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from results import Result, read_results

# A bar's name, and the section and the work of the results whose geometric mean it shows. No work means all.
BARS = [
    ("Decode, Q4_0", "cuda models", "llama-8b Q4_0 tg128"),
    ("Decode, Q4_K_M", "cuda models", "llama-8b Q4_K_M tg128"),
    ("At 32,768 tokens, 4 bits against f16", "cuda models", "llama-8b Q4_0 tg64 after 32,768, --kv tq4"),
    ("Decode, 8 sequences", "cuda models", "llama-8b Q4_0 8 sequences"),
    ("Decode, 32 sequences", "cuda models", "llama-8b Q4_0 32 sequences"),
    ("Prompt of 512 tokens, Q4_K_M", "cuda models", "llama-8b Q4_K_M pp512"),
    ("Decode through Vulkan", "vulkan models", "llama-8b Q4_0 tg128"),
    ("Attention forward", "attention grid", None),
    ("Attention backward", "attention backward", None),
]
TITLE = "Times the peer's speed on an H100, for an 8B model and bf16 attention"
WIDTH, LABELS, LONGEST_BAR, TOP, PITCH = 880, 300, 280, 44, 28


def add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> None:
    SubElement(parent, tag, {name.replace("_", "-"): str(value) for name, value in attributes.items()}).text = text


def bar(results: list[Result], name: str, section: str, work: str | None) -> Result:
    chosen = [result for result in results if result.section == section and work in (None, result.work)]
    if not chosen:
        raise SystemExit(f"error: the results have no {work or 'figures'} in `{section}`")
    own, peer = (statistics.geometric_mean(getattr(result, side) for result in chosen) for side in ("own", "peer"))
    peers = " or ".join(sorted({result.peer_name for result in chosen}))
    return Result(section, name if work else f"{name}, {len(chosen)} shapes", own, peer, peers, chosen[0].unit)


def draw(bars: list[Result]) -> Element:
    height, unit = TOP + PITCH * len(bars) + 20, LONGEST_BAR / max(result.ratio for result in bars)
    style = {"font-family": "sans-serif", "font-size": "13", "fill": "#222"}
    svg = Element("svg", style, xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {WIDTH} {height}")
    add(svg, "rect", width=WIDTH, height=height, fill="white")
    add(svg, "text", TITLE, x=12, y=24, font_weight="bold")
    for index, result in enumerate(bars):
        top, length = TOP + PITCH * index, round(unit * result.ratio)
        figures = f"{int(result.own):,} {result.unit}; {result.peer_name} {result.peer:,.0f}"
        add(svg, "text", result.work, x=LABELS - 8, y=top + 14, text_anchor="end")
        add(svg, "rect", x=LABELS, y=top, width=length, height=PITCH - 8, fill="#d9622b")
        add(svg, "text", f"{int(100 * result.ratio) / 100:.2f} × ({figures})", x=LABELS + length + 8, y=top + 14)
    peer = LABELS + round(unit)
    add(svg, "line", x1=peer, x2=peer, y1=TOP - 6, y2=height - 22, stroke="#222", stroke_dasharray="4 3")
    add(svg, "text", "the peer", x=peer, y=height - 8, text_anchor="middle")
    return svg


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    args = parser.parse_args()
    results = read_results(args.results)
    svg = draw([bar(results, *choice) for choice in BARS])
    indent(svg)
    ElementTree(svg).write(args.chart, encoding="utf-8")


if __name__ == "__main__":
    main()
