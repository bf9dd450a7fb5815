"""The lead by model, as an SVG that depends on nothing but the results."""

import math

from benchmarks.report import leads
from benchmarks.report.text import device_title
from benchmarks.workloads import PEERS, POSTERIORS

WIDTH, LEFT, RIGHT, TOP, LINE = 720, 150, 90, 56, 20
AHEAD, BEHIND, GREY = "#1f6fb2", "#c8402f", "#b0b0b0"


def label(x, y, text, anchor="start"):
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}">{text}</text>'


def segment(x1, y1, x2, y2, colour):
    return f'<path d="M{x1:.1f} {y1}L{x2:.1f} {y2}" stroke="{colour}"/>'


def dot(x, y, radius, colour):
    return f'<circle cx="{x:.1f}" cy="{y}" r="{radius}" fill="{colour}"/>'


def lead_plot(rows, device):
    """None if no peer ran a reference posterior."""
    if not (best := leads.best_leads(rows, POSTERIORS, PEERS[device])):
        return None
    every = {
        model: [leads.nuts_lead(row).value for row in leads.contests(rows, model, PEERS[device])] for model in best
    }
    powers = [math.log10(value) for values in every.values() for value in values]
    low, high, bottom = min(-0.3, min(powers) - 0.1), math.ceil(max(1, *powers)), TOP + LINE * len(best)

    def x(value):
        return LEFT + (WIDTH - LEFT - RIGHT) * (math.log10(value) - low) / (high - low)

    shapes = [
        '<rect width="100%" height="100%" fill="white"/>',
        label(10, 20, f"{device_title(device)}: cobnut's lead over the best peer, in smallest ESS a second"),
        label(10, 38, "Grey dots are the other peers. To the left of the black line, a peer is faster."),
    ]
    for power in range(math.ceil(low), high + 1):
        shapes.append(segment(x(10**power), TOP - 6, x(10**power), bottom, "#e4e4e4" if power else "black"))
        shapes.append(label(x(10**power), bottom + 16, f"{10**power:,}", "middle"))
    for index, model in enumerate(sorted(best, key=lambda model: -best[model].value)):
        y, lead = TOP + LINE * index + LINE // 2, best[model]
        colour = AHEAD if lead.value >= 1 else BEHIND
        shapes += [label(LEFT - 10, y + 4, model, "end"), segment(x(1), y, x(lead.value), y, colour)]
        shapes += [dot(x(value), y, 3, GREY) for value in sorted(every[model])[1:]]
        shapes += [dot(x(lead.value), y, 5, colour), label(WIDTH - 10, y + 4, str(lead).replace("\\", ""), "end")]
    size = f'width="{WIDTH}" height="{bottom + 26}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, *shapes, "</svg>\n"])
