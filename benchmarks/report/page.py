"""Fills the blocks of the page: `<!-- table NAME -->` to `<!-- end -->`. One that has no results is left as it is.

NAME is `targets`, `losses` or `failures`, or a table and a device, as in `inverse-cuda`.
"""

import re
from pathlib import Path

from benchmarks.report import leads, losses, nuts, plots, tables, targets
from benchmarks.report.text import Sources, device_title, hardware, table
from benchmarks.workloads import PEERS

PAGE = Path(__file__).parents[2] / "docs" / "performance.md"
BLOCK = re.compile(r"<!-- table (\S+) -->\n.*?<!-- end -->", re.DOTALL)


def paragraphs(*texts):
    return "\n\n".join(filter(None, texts))


def with_footnotes(text):
    return paragraphs(text, leads.footnotes(text))


def machines(measured):
    found = {device: "; ".join(dict.fromkeys(map(hardware, rows))) for device, rows in measured.items() if rows}
    return " ".join(f"**{device_title(device)}:** {names}." for device, names in found.items())


def summaries(results, measured):
    failures = list(losses.failure_lines(results))
    blocks = {"failures": failures and paragraphs("These failed to run.", table(failures, words=5))}
    if any(measured.values()):
        lost = list(losses.loss_lines(measured))
        blocks["targets"] = paragraphs(with_footnotes(table(targets.lines(measured), words=5)), machines(measured))
        blocks["losses"] = with_footnotes(table(lost, words=4)) if lost else "No lead in the results is under 1."
    return blocks


def device_blocks(device, rows):
    """The blocks by name, and the plots by path."""
    blocks, images = {}, {}
    for part in dict.fromkeys(row["part"] for row in rows):
        own = [row for row in rows if row["part"] == part]
        sources = Sources(own)
        if part != "nuts":
            blocks[part] = paragraphs(sources.caption(device), with_footnotes(table(tables.lines(part, own, sources))))
        elif device in PEERS:
            for name, lines in nuts.TABLES.items():
                found = table(lines(own, sources, device), words=1 + (name == "nuts"))
                blocks[name] = paragraphs(sources.caption(device), with_footnotes(found))
            if plot := plots.lead_plot(own, device):
                images[path := f"plots/lead-{device}.svg"] = plot
                blocks["leads"] = paragraphs(f"![The lead over the best peer, by model]({path})", blocks["leads"])
    return {f"{name}-{device}": text for name, text in blocks.items()}, images


def render(results, page=PAGE):
    """The text of the page and of each plot, by path. `results` maps a device to its rows."""
    measured = {device: [row for row in rows if "error" not in row] for device, rows in results.items()}
    blocks, files = summaries(results, measured) if results else {}, {}
    for device, rows in measured.items():
        own, images = device_blocks(device, rows)
        blocks |= own
        files |= {page.parent / path: image for path, image in images.items()}

    def filled(match):
        if match[1] not in blocks:
            return match[0]
        return paragraphs(f"<!-- table {match[1]} -->", blocks[match[1]], "<!-- end -->")

    return files | {page: BLOCK.sub(filled, page.read_text(encoding="utf-8"))}


def write(results, page=PAGE):
    for path, text in render(results, page).items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
