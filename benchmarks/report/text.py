"""How numbers, tables and their sources are written."""

from statistics import median
from string import ascii_lowercase

DEVICES = {"cuda": "GPU", "cpu": "One CPU core"}


def device_title(device):
    return DEVICES.get(device) or f"{device.removeprefix('cpu')} CPU cores"


def number(value):
    """Three significant figures, and every whole digit. A count is written as it is."""
    if isinstance(value, int) or abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:#.3g}" if value else "0"


def with_range(values, write=number):
    """The median, and the extremes of several."""
    low, high = write(min(values)), write(max(values))
    return write(median(values)) + (f" ({low} to {high})" if low != high else "")


def count(value):
    return f"{value:,.0f}"


def percent(share):
    return f"{share:.1%}"


def rhat(value):
    return f"{value:.3f}"


def spread(sides):
    """Half the range of the repeats over their median, for the least steady side."""
    shares = [(max(each) - min(each)) / 2 / median(each) for each in sides if each[1:] and median(each)]
    return f"±{max(shares):.0%}" if shares else None


def cell(value):
    if value is None:
        return ""
    return number(value) if isinstance(value, int | float) else " ".join(str(value).split()).replace("|", "\\|")


def table(lines, words=1):
    """Each line maps headings to cells. Empty columns are left out, and all but the first `words` align right."""
    lines = [{heading: cell(value) for heading, value in line.items()} for line in lines]
    headings = dict.fromkeys(heading for line in lines for heading in line)
    headings = [heading for heading in headings if any(line.get(heading) for line in lines)]
    rule = "|" + "".join("---|" if index < words else "---:|" for index in range(len(headings)))
    first, *rest = (
        "|" + "".join(f" {each} |" if each else " |" for each in cells)
        for cells in (headings, *([line.get(heading) for heading in headings] for line in lines))
    )
    return "\n".join([first, rule, *rest])


def hardware(row):
    found = row["run"]["hardware"]
    cores = f"{found['cores']} core{'s' * (found['cores'] > 1)} of {found['cpu']}"
    return f"{found['gpu']} with {cores}" if "gpu" in found else cores


def setup(row):
    versions = (f"{name} {version}" for name, version in row["run"]["versions"].items() if version)
    return f"{hardware(row)}; {', '.join(versions)}; {row['run']['date'][:10]}"


class Sources:
    """The machines and versions behind some rows. If there are several, each gets a letter."""

    def __init__(self, rows):
        self._rows, self._setups = rows, list(dict.fromkeys(map(setup, rows)))

    def _letter(self, text):
        laps, index = divmod(self._setups.index(text), 26)
        return ascii_lowercase[index] * (laps + 1)

    def column(self, *rows):
        letters = sorted({self._letter(setup(row)) for row in rows})
        return {"run": ", ".join(letters)} if self._setups[1:] else {}

    def _describe(self, text):
        rows = [row for row in self._rows if setup(row) == text]
        peers = [row.get("peer_version") or (row.get("theirs") or {}).get("version") or "" for row in rows]
        peers = sorted({package for each in peers for package in each.split(", ") if package})
        seeds = sorted({seed for row in rows for seed in row.get("seeds", ())})
        facts = [text, peers and f"Peers: {', '.join(peers)}", seeds and f"Seeds: {', '.join(map(str, seeds))}"]
        return ". ".join(filter(None, facts)) + "."

    def caption(self, device):
        if self._setups[1:]:
            runs = (f"- Run {self._letter(text)}: {self._describe(text)}" for text in self._setups)
            return "\n".join([f"**{device_title(device)}.**", "", *runs])
        return f"**{device_title(device)}.** {self._describe(self._setups[0])}"
