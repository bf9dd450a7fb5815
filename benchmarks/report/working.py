"""The cells of the working models' tables, and the figures of their targets."""

from statistics import median

from benchmarks.report import leads
from benchmarks.report.text import count, number, rhat, spread
from benchmarks.workloads import GOAL_ESS, STEP_CHAINS, STEP_GOALS

GOALS = {
    f"{model}, {chains} chains": goal
    for model, goals in STEP_GOALS.items()
    for chains, goal in zip(STEP_CHAINS, goals, strict=True)
}


def microseconds(row):
    cells = {f"{side}, µs": 1e6 * median(each) for side, each in row["times"].items()}
    return {"engine": row["engine"], **cells, "lead": leads.time_lead(row), "spread": spread(row["times"].values())}


def steps(row):
    return microseconds(row) | {"goal on an H200, µs": GOALS.get(row["name"])}


def time_growth(row):
    small, large = (median(each["times"]) for each in row["sizes"])
    return large / small


def memory_growth(row):
    return row["sizes"][1]["bytes"] / row["sizes"][0]["bytes"]


def growth(row):
    small, large = row["sizes"]
    return {
        "engine": " to ".join(dict.fromkeys(each["engine"] for each in row["sizes"])),
        "µs a step": f"{number(1e6 * median(small['times']))} to {number(1e6 * median(large['times']))}",
        "times as long": time_growth(row),
        "MiB": f"{number(small['bytes'] / 2**20)} to {number(large['bytes'] / 2**20)}",
        "times as much": memory_growth(row),
    }


def our_answer(row):
    answer = row["ours"]["answer"]
    return number(answer["seconds"]) if answer["is_usable"] else f"none in {number(answer['seconds'])}"


def their_answer(row):
    """NumPyro cannot be asked for an ESS. So its first run's sampling is lengthened in proportion, if need be."""
    side = row["theirs"]
    if row["shortened"] or not side["runs"]:
        return None
    run = side["runs"][0]
    more = max(0, GOAL_ESS / run["ess"] - 1) * (run["seconds"] - run["warmup_seconds"])
    return f"{'about ' * bool(more)}{number(side['compile_seconds'] + run['seconds'] + more)}"


def side_cells(side):
    if not side["runs"]:
        return {"seconds": f"stopped at {side['stopped_after']}"}
    middle = {key: median(run[key] for run in side["runs"]) for key in ("seconds", "ess", "steps")}
    return {
        "seconds": middle["seconds"],
        "smallest ESS": count(middle["ess"]),
        "R-hat": rhat(max(run["rhat"] for run in side["runs"])),
        "steps a draw": middle["steps"],
        "ESS a second": median(leads.rates(side)),
    }


def fits(row):
    ours, theirs = row["ours"], row["theirs"]
    first = {"sampler": "cobnut", "draws": f"{row['warmup']:,} + {row['draws']:,}"} | side_cells(ours)
    first |= {"lead": theirs and leads.nuts_lead(row), "compile, s": ours["compile_seconds"]}
    lines = [first | {"to a usable answer, s": our_answer(row)}]
    if theirs:
        cells = {"compile, s": theirs["compile_seconds"], "to a usable answer, s": their_answer(row)}
        lines.append({"sampler": "NumPyro"} | side_cells(theirs) | cells)
    return lines
