"""Which NUTS runs are compared: the models, peers, seeds and lengths."""

from typing import NamedTuple

POSTERIORS = (
    "eight_schools",
    "kidiq",
    "earnings",
    "sblrc",
    "diamonds",
    "arK",
    "low_dim_gauss_mix",
    "radon_mn",
    "radon_all",
    "irt_2pl",
    "garch11",
    "arma11",
    "hmm_example",
    "lotka_volterra",
    "gp_pois_regr",
)


class Workload(NamedTuple):
    chains: int
    warmup: int
    draws: int


WORKLOADS = {"cpu": Workload(4, 1000, 1000), "cuda": Workload(1024, 500, 500)}
LOGISTIC_CHAINS = 64
SEEDS = (1, 2, 3)
PEER_SEEDS = {"cpu": SEEDS, "cuda": (1,)}
METRIC_SEEDS = {"cpu": tuple(range(1, 10)), "cuda": SEEDS}  # The CPU's times are the less steady.
# Those among which the best is sought: defaults on the CPU, the strongest settings on a GPU.
PEERS = {
    "cpu": ("cmdstan", "stanli", "nutpie", "nutpie-pymc", "numpyro"),
    "cuda": ("numpyro", "numpyro-dense", "chees"),
}
_SLOW = ("diamonds", "radon_all", "irt_2pl", "gp_pois_regr")
# Warm-up and kept draws by model and peer, where the peer is too slow for the whole. "*" stands for any.
SHORTENED = {
    "cpu": {},
    "cuda": {
        (model, peer): (200, 100)
        for peer, models in {"numpyro": _SLOW, "numpyro-dense": (*_SLOW, "radon_mn")}.items()
        for model in models
    },
}
GOAL_ESS, GOAL_RHAT = 400, 1.01  # Of a cold start.

# The working models, and the microseconds that a step should take on an H200 at each number of chains.
STEP_CHAINS = (4, 128)
STEP_GOALS = {
    "crossed": (60, 500),
    "volatility": (40, 80),
    "horseshoe": (35, 70),
    "spatial": (30, 90),
    "saas": (110, 120),
    "exact_gp": (1000, 8000),
    "pharmacokinetics": (150, 200),
    "hmm": (200, 650),
    "network": (70, 750),
    "ordinal": (45, 170),
}
WORKING = tuple(STEP_GOALS)
FITTED = tuple(model for model in WORKING if model != "network")  # Its posterior has many modes.
GROWING = tuple(model for model in WORKING if model not in ("saas", "exact_gp"))  # Their cost is cubic.
WORKING_FIT = Workload(4, 1000, 1000)
SHORTENED_FITS = {
    "cpu": {"exact_gp": (50, 50)} | dict.fromkeys(("crossed", "ordinal", "hmm", "pharmacokinetics"), (200, 200)),
    "cuda": {"exact_gp": (200, 200), "pharmacokinetics": (100, 100), "hmm": (200, 200)},
}


def chosen(known, asked):
    """In the order asked, so that a run that may be cut short can put the dearest last."""
    return list(known) if asked is None else [name for name in dict.fromkeys(asked) if name in known]


def peers_of(model, device, asked=None):
    if model == "logistic":
        return chosen(["numpyro"], asked)
    dense = device == "cpu" and (model == "diamonds" or asked is not None)
    return chosen([*PEERS[device], *["numpyro-dense"] * dense], asked)


def workload_of(model, peer, device, overrides):
    """`overrides` is like a device's entry of SHORTENED, and comes before it."""
    work = WORKLOADS[device]
    if model == "logistic":
        work = work._replace(chains=LOGISTIC_CHAINS)
    for table in (overrides, SHORTENED[device]) if peer != "cobnut" else ():
        for key in ((model, peer), (model, "*"), ("*", peer), ("*", "*")):
            if key in table:
                return Workload(work.chains, *table[key])
    return work


def working_fit(model, device, overrides):
    asked = (overrides.get((name, peer)) for name in (model, "*") for peer in ("numpyro", "*"))
    return Workload(WORKING_FIT.chains, *next(filter(None, asked), SHORTENED_FITS[device].get(model, WORKING_FIT[1:])))


def reaches_goal(run):
    return run["ess"] >= GOAL_ESS and run["rhat"] < GOAL_RHAT
