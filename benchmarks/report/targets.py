"""The project's speed targets, each beside what was measured."""

from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from benchmarks.report import leads, working
from benchmarks.report.leads import Lead
from benchmarks.report.text import device_title
from benchmarks.timing import EVERY_ROW
from benchmarks.workloads import FITTED, GROWING, PEERS, POSTERIORS, WORKING


class Figure(NamedTuple):
    lead: Lead
    note: str = ""
    whole: bool = True  # Whether everything that the target covers has been measured.


class Target(NamedTuple):
    what: str
    rule: str  # "at least", "at most" or "under".
    limit: float
    measure: Callable  # From a device's rows, by part and name, to a Figure. Raises KeyError for a missing row.


def of_row(part, name, value=leads.time_lead):
    return lambda found: Figure(Lead(value(found[part][name])))


def worst(part, value, pick=min, where=lambda row: True, expected=1):
    def measure(found):
        values = {name: value(row) for name, row in found[part].items() if where(row)}
        name = pick(values, key=values.get, default=None)
        return Figure(Lead(values[name]), f"{name}; the worst of {len(values)}", len(values) >= expected)

    return measure


def growth(part, field, small, large):
    """The steeper of the two: with the rows condensed, and with every row visited."""

    def measure(found):
        ends = ([found[part][f"{rows:,} rows{way}"][field] for rows in (small, large)] for way in ("", EVERY_ROW))
        return Figure(Lead(max(last / first for first, last in ends)))

    return measure


def nuts(models, peers, mean=False):
    """The lead over the best of the peers: on the worst of the models, or as their geometric mean."""

    def measure(found):
        if not (best := leads.best_leads(found["nuts"].values(), models, peers)):
            raise KeyError(models)
        pairs = [f"{model}, {peer}" in found["nuts"] for model in models for peer in peers]
        lead = leads.mean_of(best.values()) if mean else leads.least(best.values())
        notes = [] if mean or len(models) == 1 else [model for model in best if best[model] is lead]
        if mean and not leads.agrees(lead) and (agreed := list(filter(leads.agrees, best.values()))):
            notes.append(f"{leads.mean_of(agreed)} on the {len(agreed)} models where the peer's chains agree")
        notes += [f"{sum(pairs)} of {len(pairs)} comparisons"] * (not all(pairs))
        return Figure(lead, "; ".join(notes), all(pairs))

    return measure


def over_working(part, names, lead_of, mean):
    """The geometric mean of the leads in those rows, or the worst."""

    def measure(found):
        rows = (found[part][name] for name in names if name in found[part])
        if not (each := {row["name"]: lead for row in rows if (lead := lead_of(row))}):
            raise KeyError(names)
        lead, is_whole = leads.mean_of(each.values()) if mean else leads.least(each.values()), len(each) == len(names)
        notes = [name for name in each if each[name] is lead] + [f"{len(each)} of {len(names)}"] * (not is_whole)
        return Figure(lead, "; ".join(notes), is_whole)

    return measure


def step_lead(row):
    return leads.time_lead(row) and Lead(leads.time_lead(row))


def fit_lead(row):
    return row["theirs"] and leads.nuts_lead(row)


def working_targets(*comparisons):
    """Each comparison has what it measures, its part, its rows, their leads, and the least mean and worst lead."""
    for what, part, names, lead_of, mean, least in comparisons:
        yield Target(
            f"Working models: {what}, geometric mean", "at least", mean, over_working(part, names, lead_of, True)
        )
        yield Target(f"Working models: {what}, worst", "at least", least, over_working(part, names, lead_of, False))
    for what, value in (("a step", working.time_growth), ("memory", working.memory_growth)):
        measure = worst("growth", value, max, lambda row: row["name"] in GROWING, len(GROWING))
        yield Target(f"Working models: growth of {what} with ten times the rows", "at most", 12, measure)


def over_torch(row):
    return leads.time_leads(row)["torch"]


def is_sampler(row):
    return row["operation"] in ("gamma", "beta", "Dirichlet, 16 parts", "Poisson", "binomial", "LKJ sample")


def is_float64_value(row):
    return row["dtype"] == "float64" and not row["operation"].endswith("gradient")


def field(name, unit=1):
    return lambda row: row[name] / unit


def our_rate(row):
    return median(leads.rates(row["ours"]))


def our_seconds(row):
    return median(row["times"]["cobnut"])


OVER_NUMPYRO = {"eight_schools": 100, "radon_mn": 30, "kidiq": 30, "irt_2pl": 10, "garch11": 30, "arma11": 30}
OVER_NUMPYRO |= {"hmm_example": 30, "lotka_volterra": 10, "gp_pois_regr": 10, "logistic": 10}
OPERATIONS = {"gamma": 2, "Dirichlet, 16 parts": 2, "Poisson": 2.5, "binomial": 20, "gamma gradient": 2}
OPERATIONS |= {"beta gradient": 1, "LKJ sample": 3, "LKJ log density, with backward": 3}
OPERATIONS |= {"Gaussian NLL of 4,096, with backward": 1}
INVERSES = {"262,144 x 8": 5, "65,536 x 32": 5, "4,096 x 128": 3, "64 x 512": 2}
INVERSES |= {"1 x 1,024": 1.5, "1 x 4,096": 4, "1 x 16,384": 3}


def either_device(memory):
    """Constant and linear growth are judged from 100,000 to 1,000,000 rows, with half as much again to spare."""
    compiled = of_row("start", "new values of the same shapes", lambda row: row["kernels_compiled"])
    yield Target("First draw of radon_mn, seconds", "under", 5, of_row("start", "empty cache", field("seconds")))
    yield Target("Kernels compiled for new values", "at most", 0, compiled)
    for what, name, limit in (("compile time", "compile_seconds", 1.5), ("a step", "step_seconds", 15), memory):
        yield Target(f"Ten times the rows: growth of {what}", "at most", limit, growth("rows", name, 10**5, 10**6))
    for what, part in (("device and engine", "engines"), ("metric", "metrics")):
        measure = worst(part, leads.auto_over_best, max, expected=len(POSTERIORS))
        yield Target(f"Auto's {what}: cost over the best", "at most", 1.5, measure)


def gpu_nuts():
    peers = PEERS["cuda"]
    yield Target("NUTS over NumPyro's defaults, geometric mean", "at least", 50, nuts(POSTERIORS, ["numpyro"], True))
    yield Target("NUTS over the best peer, geometric mean", "at least", 15, nuts(POSTERIORS, peers, True))
    yield Target("NUTS over the best peer, worst model", "at least", 2, nuts(POSTERIORS, peers))
    for model, limit in OVER_NUMPYRO.items():
        yield Target(f"NUTS over NumPyro's defaults, {model}", "at least", limit, nuts([model], ["numpyro"]))
    yield from either_device(("device memory", "device_bytes", 15))
    yield Target("A logistic step over its floor", "at most", 4, worst("logistic", leads.over_floor, max, expected=3))
    memory = growth("large", "device_bytes", 10**6, 10**7)
    yield Target("From 1 to 10 million rows: growth of device memory", "at most", 15, memory)
    yield Target("OpenCL's time over CUDA's", "at most", 2, of_row("opencl", "radon_mn", leads.opencl_over_cuda))
    yield Target("5,000 fits, seconds", "under", 10, of_row("many", "cobnut, empty cache", our_seconds))
    loops = worst("many", leads.time_lead, where=leads.time_lead)
    yield Target("5,000 fits over a loop of the fastest CPU peer", "at least", 100, loops)


def gpu_tensors():
    for name, limit in OPERATIONS.items():
        yield Target(
            f"{name}, float32, over the faster peer", "at least", limit, of_row("operations", f"{name}, float32")
        )
    loss = of_row("operations", f"Gaussian NLL of {2**26:,}, with backward, float32", leads.over_floor)
    yield Target("Gaussian NLL over its memory floor", "at most", 1.25, loss)
    values = worst("operations", over_torch, where=is_float64_value)
    yield Target("float64 operations over torch, gradients apart", "at least", 1, values)
    for shape, limit in INVERSES.items():
        yield Target(f"Inverse of {shape} over torch", "at least", limit, of_row("inverse", f"{shape}, float64"))
    for size in ("30 x 3", "500 x 10"):
        yield Target(f"GP gradient at {size} over BoTorch", "at least", 3, of_row("gp", size))
    for size, limit in (("2,000 x 50", 1), ("10,000 x 100", 10)):
        yield Target(f"GP fit at {size}, GB", "under", limit, of_row("gp-large", size, field("device_bytes", 1e9)))


def cpu_nuts():
    peers = PEERS["cpu"]
    yield Target("NUTS over the best peer's defaults, geometric mean", "at least", 5, nuts(POSTERIORS, peers, True))
    yield Target("NUTS over the best peer's defaults, worst model", "at least", 1, nuts(POSTERIORS, peers))
    for model in ("eight_schools", "radon_mn", "irt_2pl", "garch11"):
        yield Target(f"NUTS over the best peer's defaults, {model}", "at least", 3, nuts([model], peers))
    yield Target("diamonds, ESS a second", "at least", 500, of_row("nuts", "diamonds, cobnut", our_rate))
    yield from either_device(("memory", "host_bytes", 15))


def cpu_tensors():
    yield Target("Samplers over torch", "at least", 1, worst("operations", over_torch, where=is_sampler))
    inverses = worst("inverse", over_torch, where=lambda row: row["size"] >= 256)
    yield Target("Inverse over torch, from 256 rows up", "at least", 1, inverses)


GPU_WORKING = working_targets(
    ("a step over NumPyro's", "steps", working.GOALS, step_lead, 7, 2),
    ("ESS a second over NumPyro's", "fits", FITTED, fit_lead, 30, 8),
)
CPU_WORKING = working_targets(("a gradient over JAX's", "gradients", WORKING, step_lead, 4, 1))
TARGETS = {
    "cuda": [*GPU_WORKING, *gpu_nuts(), *gpu_tensors()],
    "cpu": [*CPU_WORKING, *cpu_nuts(), *cpu_tensors()],
    "cpu2": [*cpu_tensors()],
}


def verdict(target, figure):
    value = figure.lead.value
    if {"at least": value >= target.limit, "at most": value <= target.limit, "under": value < target.limit}[
        target.rule
    ]:
        return "met" if figure.whole else "met so far"
    if leads.BOUND in figure.lead.marks:
        return "**undecided**"
    return "**short**" if figure.whole else "**short so far**"


def lines(measured):
    """`measured` maps a device to its rows."""
    for device, targets in TARGETS.items():
        found = {}
        for row in measured.get(device, ()):
            found.setdefault(row["part"], {})[row["name"]] = row
        for target in targets:
            line = {"device": device_title(device), "what": target.what, "target": f"{target.rule} {target.limit:g}"}
            try:
                figure = target.measure(found)
            except KeyError:
                yield line | {"measured": None, "verdict": "no results"}
            else:
                note = f" ({figure.note})" * bool(figure.note)
                yield line | {"measured": f"{figure.lead}{note}", "verdict": verdict(target, figure)}
