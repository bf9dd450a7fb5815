"""cobnut's lead over a peer. Each is taken from a single row, so its two sides ran on one machine in one run."""

import math
from statistics import geometric_mean, median
from typing import NamedTuple

from benchmarks.report.text import number
from benchmarks.workloads import reaches_goal

DISAGREE = 1.1  # The R-hat beyond which a side's ESS says little.
BOUND, SHORTENED, THEY_DISAGREE, WE_DISAGREE = "†", "\\*", "‡", "§"
FOOTNOTES = {
    SHORTENED: "The peer is too slow for the whole run, so both sides ran the same shorter one.",
    BOUND: "The peer was stopped before it finished, so this is a bound and not a ratio.",
    THEY_DISAGREE: f"The peer's chains disagree (R-hat over {DISAGREE}), which lowers its ESS and flatters cobnut.",
    WE_DISAGREE: f"cobnut's chains disagree (R-hat over {DISAGREE}).",
}


class Lead(NamedTuple):
    value: float
    marks: frozenset = frozenset()

    def __str__(self):
        marks = "".join(mark for mark in FOOTNOTES if mark in self.marks)
        return f"{'over ' * (BOUND in self.marks)}{number(self.value)}{marks}"


def agrees(lead):
    return THEY_DISAGREE not in lead.marks


def least(leads):
    return min(leads, key=lambda lead: lead.value)


def mean_of(leads):
    return Lead(geometric_mean(lead.value for lead in leads), frozenset().union(*(lead.marks for lead in leads)))


def time_leads(row):
    """By peer, from the medians of the repeats."""
    times = {side: median(each) for side, each in row.get("times", {}).items()}
    ours = times.pop("cobnut", None)
    return {peer: seconds / ours for peer, seconds in times.items()} if ours else {}


def time_lead(row):
    return min(time_leads(row).values(), default=None)


def over_floor(row):
    return median(row["times"]["cobnut"]) / row["floor_seconds"] if row.get("floor_seconds") else None


def auto_over_best(row):
    if "step_seconds" in row:
        steps = {way: median(each) for way, each in row["step_seconds"].items()}
        return steps[row["auto"]] / min(steps.values())
    found = {metric: median(each) for metric, each in row["ess_a_second"].items()}
    return max(found.values()) / found["auto"]


def opencl_over_cuda(row):
    return median(row["sample_seconds"]["opencl"]) / median(row["sample_seconds"]["cuda"])


def rates(side):
    return [run["ess"] / run["seconds"] for run in side["runs"]]


def most_rate(row):
    """Whatever a stopped peer's draws would have been, the estimator gives N of them at most N log10 N."""
    draws = row["chains"] * row["draws"]
    return draws * math.log10(draws) / row["theirs"]["stopped_after"]


def disagrees(side):
    return any(run["rhat"] > DISAGREE for run in side["runs"])


def nuts_lead(row):
    ours, theirs = row["ours"], row["theirs"]
    marks = {
        SHORTENED: row["shortened"],
        BOUND: not theirs["runs"],
        THEY_DISAGREE: disagrees(theirs),
        WE_DISAGREE: disagrees(ours),
    }
    value = median(rates(ours)) / median(rates(theirs) or [most_rate(row)])
    return Lead(value, frozenset(mark for mark, holds in marks.items() if holds))


def contests(rows, model, peers):
    """The model's rows for those of the peers that ran it."""
    return [row for row in rows if row["model"] == model and row["sampler"] in peers and row["theirs"]]


def best_leads(rows, models, peers):
    """Over the best of the peers, for each model that one of them ran."""
    return {model: least(map(nuts_lead, found)) for model in models if (found := contests(rows, model, peers))}


def cold_seconds(side):
    """None if it did not reach the goal."""
    return side["cold"][-1]["seconds"] if side["cold"] and reaches_goal(side["cold"][-1]) else None


def cold_lead(rows):
    """Over the quickest of these rows' peers, and its name. Zero if only a peer reached the goal; None if none did."""
    found = [
        (theirs / (cold_seconds(row["ours"]) or math.inf), theirs, row["sampler"])
        for row in rows
        if (theirs := cold_seconds(row["theirs"]))
    ]
    return min(found)[::2] if found else None


def leads_of(row):
    """Every lead in a row of any part, with what it measures."""
    for peer, value in time_leads(row).items():
        yield f"speed beside {peer}", Lead(value)
    if row.get("theirs"):
        yield "ESS a second", nuts_lead(row)
    if "our_sample_seconds" in row:
        yield "speed of sampling alone", Lead(row["sample_seconds"] / row["our_sample_seconds"])
    if "scores" in row:
        yield "RMSE beside BoTorch", Lead(row["scores"]["BoTorch"]["rmse"] / row["scores"]["cobnut"]["rmse"])


def footnotes(text):
    return "\n".join(f"- {mark} {note}" for mark, note in FOOTNOTES.items() if mark in text)
