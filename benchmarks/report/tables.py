"""For each part but NUTS, the cells that follow a row's name."""

from statistics import median

from benchmarks.report import leads, working
from benchmarks.report.text import count, number, percent, rhat, spread


def over(value, unit):
    return None if value is None else value / unit


def milliseconds(row):
    times = row["times"]
    return {
        **{f"{side}, ms": 1e3 * median(each) for side, each in times.items()},
        "lead": leads.time_lead(row),
        "floor, ms": over(row.get("floor_seconds"), 1e-3),
        "times the floor": leads.over_floor(row),
        "spread": spread(times.values()),
    }


def operations(row):
    return dict.fromkeys(("cobnut, ms", "torch, ms", "CuPy, ms")) | milliseconds(row)


def start(row):
    return {"seconds": row["seconds"], "kernels compiled": row["kernels_compiled"]}


def growth(row):
    return {
        "compile, s": row["compile_seconds"],
        "µs a step": 1e6 * row["step_seconds"],
        "host MiB": over(row["host_bytes"], 2**20),
        "device MiB": over(row["device_bytes"], 2**20),
    }


def logistic(row):
    return {"engine": row["engine"]} | milliseconds(row)


def compilers(row):
    own = row["times"][row["name"]]
    cells = {"compile, s": row["compile_seconds"], "ms": 1e3 * median(own)}
    return cells | {"cobnut's lead": leads.time_lead(row), "spread": spread([own])}


def large(row):
    return {
        "chosen": row["chosen"],
        "compile, s": row["compile_seconds"],
        "sample, s": row["sample_seconds"],
        "ESS of sigma": count(row["ess"]),
        "R-hat": rhat(row["rhat"]),
        "µs a step": 1e6 * median(row["times"]["cobnut"]),
        "share of a copy's speed": row["floor_seconds"] and percent(1 / leads.over_floor(row)),
        "device MiB": row["device_bytes"] / 2**20,
    }


def many(row):
    *_, own = row["times"].values()
    return {
        "fits": f"{row['fits']:,}" + (f", from {row['timed_fits']}" if "timed_fits" in row else ""),
        "in all, s": median(own),
        "trace and compile": row.get("compile_seconds"),
        "sample": row["sample_seconds"],
        "diagnose": row.get("diagnose_seconds"),
        "cobnut's lead in all": leads.time_lead(row),
        "in sampling": row["sample_seconds"] / row["our_sample_seconds"] if "timed_fits" in row else None,
        "fits that warn": row.get("warned"),
        "smallest ESS": row.get("ess"),
    }


def choices(row, repeats, write):
    cells = {way: write(median(each)) for way, each in repeats.items()}
    cells[row["auto"]] = f"**{cells[row['auto']]}**"
    return cells | {"auto's cost over the best": leads.auto_over_best(row), "spread": spread(repeats.values())}


def engines(row):
    return choices(row, row["step_seconds"], lambda seconds: number(1e6 * seconds))


def metrics(row):
    return choices(row, row["ess_a_second"], lambda rate: number(rate / 1e3) if rate else "stopped")


def opencl(row):
    seconds = row["sample_seconds"]
    cells = {"CUDA, s": median(seconds["cuda"]), "OpenCL, s": median(seconds["opencl"])}
    return cells | {"times as long": leads.opencl_over_cuda(row), "spread": spread(seconds.values())}


def scores(found):
    return {
        "RMSE": found["rmse"],
        "within the 95% interval": percent(found["coverage"]),
        "mean log density": found["log_density"],
    }


def gp_large(row):
    return {"seconds": row["seconds"], "peak GB": over(row["device_bytes"], 1e9)} | scores(row)


def gp_held_out(row):
    return [
        {"model": side, "seconds": median(row["times"][side])} | scores(found) for side, found in row["scores"].items()
    ]


# The heading of the names, and a function from a row to its line, or to a list of lines.
TABLES = {
    "steps": ("a step of", working.steps),
    "gradients": ("a gradient of", working.microseconds),
    "fits": ("model", working.fits),
    "growth": ("model", working.growth),
    "start": ("case", start),
    "rows": ("size", growth),
    "logistic": ("a step of", logistic),
    "compilers": ("by", compilers),
    "large": ("model", large),
    "many": ("sampler", many),
    "engines": ("µs a step", engines),
    "metrics": ("thousands of ESS a second", metrics),
    "opencl": ("model", opencl),
    "operations": ("operation", operations),
    "inverse": ("batch x n", milliseconds),
    "inverse-uses": ("operation, batch x n", milliseconds),
    "gp": ("points x tasks", milliseconds),
    "gp-large": ("points x tasks", gp_large),
    "gp-held-out": ("data", gp_held_out),
}


def lines(part, rows, sources):
    heading, cells_of = TABLES[part]
    for row in rows:
        found = cells_of(row)
        for cells in found if isinstance(found, list) else [found]:
            yield {heading: row["name"]} | cells | sources.column(row)
