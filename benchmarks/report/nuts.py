"""The three tables of NUTS: the leads, the cold starts, and every side of every comparison."""

from statistics import median

from benchmarks.report import leads
from benchmarks.report.text import count, number, rhat, with_range
from benchmarks.workloads import PEERS, POSTERIORS, WORKLOADS

SAMPLERS = tuple(dict.fromkeys(["cobnut", *PEERS["cpu"], *PEERS["cuda"]]))


def by_model(rows):
    """Each model's rows by sampler, in a fixed order whatever the order of the runs."""
    for model in (*POSTERIORS, "logistic"):
        own = {row["sampler"]: row for row in rows if row["model"] == model}
        if own:
            yield model, {sampler: own[sampler] for sampler in SAMPLERS if sampler in own}


def peer_cells(own, write):
    cells = dict.fromkeys(SAMPLERS[1:])
    return cells | {
        peer: write(row) if row["theirs"] else "no such model" for peer, row in own.items() if peer in cells
    }


def mean_line(title, rows, device, counts):
    """Over the reference posteriors whose lead `counts`."""

    def mean(peers):
        found = list(filter(counts, leads.best_leads(rows, POSTERIORS, peers).values()))
        return f"{leads.mean_of(found)}" + f" (of {len(found)})" * (len(found) < len(POSTERIORS)) if found else None

    return {"model": title, **{peer: mean([peer]) for peer in PEERS[device]}, "over the best": mean(PEERS[device])}


def lead_lines(rows, sources, device):
    best = leads.best_leads(rows, (*POSTERIORS, "logistic"), PEERS[device])
    for model, own in by_model(rows):
        yield {
            "model": model,
            "cobnut's ESS a second": median(leads.rates(own["cobnut"]["ours"])) if "cobnut" in own else None,
            **peer_cells(own, leads.nuts_lead),
            "over the best": best.get(model) and f"**{best[model]}**",
            **sources.column(*own.values()),
        }
    if best.keys() & POSTERIORS:
        yield (every := mean_line("geometric mean", rows, device, bool))
        agreed = mean_line("the same, if the peer's chains agree", rows, device, leads.agrees)
        if agreed | {"model": every["model"]} != every:
            yield agreed


def cold_cell(side, usual_draws):
    if not side["cold"]:
        return "stopped"
    last = side["cold"][-1]
    draws = f" with {last['draws']:,} draws" * (last["draws"] != usual_draws)
    if seconds := leads.cold_seconds(side):
        return number(seconds) + draws
    return f"not reached: R-hat {rhat(last['rhat'])}, ESS {count(last['ess'])}{draws}"


def cold_lines(rows, sources, device):
    usual = WORKLOADS[device].draws
    for model, own in by_model(rows):
        found = leads.cold_lead(leads.contests(rows, model, PEERS[device]))
        yield {
            "seconds": model,
            "cobnut": cold_cell(next(iter(own.values()))["ours"], usual),
            **peer_cells(own, lambda row: cold_cell(row["theirs"], usual)),
            "lead over the quickest": found and found[0],
            **sources.column(*own.values()),
        }


def side_line(row, sampler, side, lead=None):
    runs = side["runs"]
    line = {"model": row["model"], "sampler": sampler, "warm-up + kept": f"{row['warmup']:,} + {row['draws']:,}"}
    if not runs:
        stopped = {"ESS a second": f"under {number(leads.most_rate(row))}", "seconds": f"over {side['stopped_after']}"}
        return line | stopped | {"cobnut's lead": lead}
    return line | {
        "seeds": ", ".join(str(run["seed"]) for run in runs) + ", then stopped" * ("stopped_after" in side),
        "ESS a second": with_range(leads.rates(side)),
        "cobnut's lead": lead,
        "smallest ESS": count(median(run["ess"] for run in runs)),
        "seconds": median(run["seconds"] for run in runs),
        "steps a draw": median(run["steps"] for run in runs),
        "divergences": with_range([run["divergences"] for run in runs], count),
        "largest R-hat": rhat(max(run["rhat"] for run in runs)),
        "compile, s": side["compile_seconds"],
    }


def side_lines(rows, sources, device):
    """Each peer comes under the run of cobnut with which it is compared."""
    for _, own in by_model(rows):
        groups = {}
        for row in own.values():
            groups.setdefault((row["run"]["date"], row["warmup"], row["draws"]), []).append(row)
        for group in groups.values():
            yield side_line(group[0], "**cobnut**", group[0]["ours"]) | sources.column(group[0])
            for row in (row for row in group if row.get("theirs")):
                line = side_line(row, row["sampler"], row["theirs"], leads.nuts_lead(row))
                yield line | {"model": ""} | sources.column(row)


TABLES = {"leads": lead_lines, "cold": cold_lines, "nuts": side_lines}
