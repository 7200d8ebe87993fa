"""Samples, and the table, JSON and chart that are made of them."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field

KUBELET = "kubelet"
OURS = ("spdy", "websocket")
SERVER = "streamsrv"  # the contender in a row that does not tell the transports apart
BASELINE = "baseline, "  # starts the name of a contender that is another build of streamsrv
BARE = "limit: "  # starts the name of a contender that does only what no server could avoid


@dataclass
class Row:
    """One workload's samples. Missing a `guard` or a `limit` fails the run, and a `target` not."""

    name: str
    unit: str
    guard: float | None = None  # the least ratio to `reference`
    target: float | None = None  # the ratio that the project aims for
    limit: float | None = None  # what our figure must stay under
    samples: dict = field(default_factory=lambda: defaultdict(list))  # by contender
    details: dict = field(default_factory=lambda: defaultdict(dict))  # by contender, then by case
    reference: str = KUBELET

    def median(self, contender):
        return statistics.median(self.samples[contender])

    def advantage(self, contender, other):
        """How many times better `contender` is than `other`."""
        ours, theirs = self.median(contender), self.median(other)
        return ours / theirs if self.unit == "MiB/s" else theirs / ours

    @property
    def ratios(self):
        """How many times better than `reference` each of ours is."""
        if self.reference not in self.samples:
            return {}
        return {name: self.advantage(name, self.reference) for name in self._ours}

    @property
    def shares(self):
        """How much of the bare limit each of ours reaches, and the target would."""
        if not (bare := next((name for name in self.samples if name.startswith(BARE)), None)):
            return {}
        shares = {name: self.advantage(name, bare) for name in self._ours}
        if self.target and self.ratios:
            shares["the target"] = self.target * self.advantage(self.reference, bare)
        return shares

    @property
    def _ours(self):
        return [
            name for name in (*OURS, SERVER, "h2") if name in self.samples.keys() - {self.reference}
        ]

    @property
    def missed(self):
        if self.limit and any(self.median(name) >= self.limit for name in self._ours):
            return True
        return bool(self.guard) and any(ratio < self.guard for ratio in self.ratios.values())

    def __str__(self):
        def cell(contender):
            low, high = min(self.samples[contender]), max(self.samples[contender])
            spread = f" ({_round(low)} to {_round(high)})" if low != high else ""
            ratio = f" {self.ratios[contender]:.2f}x" if contender in self.ratios else ""
            if BASELINE + contender in self.samples:
                ratio += f", {self.advantage(contender, BASELINE + contender):.2f}x the baseline"
            lines = [f"  {contender:<28} {_round(self.median(contender)):>6}{spread}{ratio}"]
            for case, figures in self.details.get(contender, {}).items():
                listed = ", ".join(f"{_round(value)} {unit}" for unit, value in figures.items())
                lines.append(f"      {case}: {listed}")
            return "\n".join(lines)

        target = f", target {self.target}x" if self.target and self.ratios else ""
        guard = f", guard {self.guard}x" if self.guard and self.ratios else ""
        limit = f", limit {self.limit}" if self.limit else ""
        title = f"{self.name}, {self.unit}{target}{guard}{limit}{': MISSED' * self.missed}"
        lines = [title, *map(cell, self.samples)]
        if shares := ", ".join(f"{name} {share:.0%}" for name, share in self.shares.items()):
            lines.append(f"  of the limit: {shares}")
        return "\n".join(lines)

    def as_json(self):
        medians = {contender: self.median(contender) for contender in self.samples}
        results = {"ratios": self.ratios, "shares": self.shares, "missed": self.missed}
        return vars(self) | {"medians": medians} | results


def _round(number):
    return f"{number:.0f}" if abs(number) >= 100 else f"{number:.3g}"


def table(rows):
    """The fair shares in Markdown."""
    lines = ["| Workload | Kubelet | streamsrv | Limit |", "|---|---|---|---|"]
    for row in rows:
        kubelet = _round(row.median(KUBELET)) if KUBELET in row.samples else ""
        limit = "The kubelet's" if row.guard else f"{row.limit or ''}"
        cells = [f"{row.name}, {row.unit}", kubelet, f"**{_round(row.median(SERVER))}**"]
        lines.append(f"| {' | '.join(cells)} | {limit}{', missed' * row.missed} |")
    return "\n".join(lines)


def chart(rows):
    """An SVG with a bar for each transport in each row that has a guard."""
    rows = [row for row in rows if row.guard and row.samples.keys() >= {KUBELET, *OURS}]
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
