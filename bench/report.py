"""Samples, and the table, JSON and chart that are made of them."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field

KUBELET = "kubelet"
OURS = ("spdy", "websocket")
BASELINE = "baseline, "  # starts the name of a contender that is another build of streamsrv


@dataclass
class Row:
    name: str
    unit: str
    floor: float | None = None
    samples: dict = field(default_factory=lambda: defaultdict(list))  # by contender

    def median(self, contender):
        return statistics.median(self.samples[contender])

    def advantage(self, contender, other):
        """How many times better `contender` is than `other`."""
        return (self.median(contender) / self.median(other)) ** (1 if self.unit == "MiB/s" else -1)

    @property
    def ratios(self):
        """How many times better than the kubelet each of ours is."""
        if KUBELET not in self.samples:
            return {}
        return {name: self.advantage(name, KUBELET) for name in OURS if name in self.samples}

    @property
    def missed(self):
        return bool(self.floor) and any(ratio < self.floor for ratio in self.ratios.values())

    def __str__(self):
        def cell(contender):
            low, high = min(self.samples[contender]), max(self.samples[contender])
            spread = f" ({_round(low)} to {_round(high)})" if low != high else ""
            ratio = f" {self.ratios[contender]:.2f}x" if contender in self.ratios else ""
            if BASELINE + contender in self.samples:
                ratio += f", {self.advantage(contender, BASELINE + contender):.2f}x the baseline"
            return f"  {contender:<28} {_round(self.median(contender)):>6}{spread}{ratio}"

        floor = f", floor {self.floor}x" if self.floor and self.ratios else ""
        title = f"{self.name}, {self.unit}{floor}{': MISSED' * self.missed}"
        return "\n".join([title, *map(cell, self.samples)])

    def as_json(self):
        medians = {contender: self.median(contender) for contender in self.samples}
        return vars(self) | {"medians": medians, "ratios": self.ratios, "missed": self.missed}


def _round(number):
    return f"{number:.0f}" if abs(number) >= 100 else f"{number:.3g}"


def chart(rows):
    """An SVG with a bar for each contender in each row that has a floor."""
    rows = [row for row in rows if row.floor]
    left, step, longest = 250, 50, 5
    scale = 400 / longest
    colours = {KUBELET: "#9aa0a6", "spdy": "#1a66c2", "websocket": "#2a9d6f"}
    labels = {KUBELET: "kubelet", "spdy": "streamsrv, SPDY", "websocket": "streamsrv, WebSocket"}
    parts = ['<text x="10" y="22" font-weight="bold">Times better than the kubelet</text>']
    for x, name in zip((left, left + 90, left + 240), colours, strict=True):
        parts.append(f'<rect x="{x}" y="12" width="11" height="11" fill="{colours[name]}"/>')
        parts.append(f'<text x="{x + 16}" y="22">{labels[name]}</text>')
    for index, row in enumerate(rows):
        top = 40 + index * step
        parts.append(f'<text x="{left - 8}" y="{top + 24}" text-anchor="end">{row.name}</text>')
        for place, (name, ratio) in enumerate({KUBELET: 1, **row.ratios}.items()):
            y, width = top + 13 * place, round(min(ratio, longest) * scale)
            size = f'width="{width}" height="12"'
            parts.append(f'<rect x="{left}" y="{y}" {size} fill="{colours[name]}"/>')
            text = f"{ratio:.1f}x" + " (bar cut)" * (ratio > longest)
            parts.append(f'<text x="{left + width + 4}" y="{y + 10}" font-size="11">{text}</text>')
    size = f'width="750" height="{40 + len(rows) * step}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>", ""])
