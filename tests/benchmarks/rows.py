"""Made-up rows of results."""


def run(day=1, **hardware):
    return {
        "date": f"2030-01-{day:02}T00:00:00.000+00:00",
        "hardware": {"cpu": "Some CPU", "cores": 1} | hardware,
        "versions": {"cobnut": "0.1.0", "commit": None, "torch": "2.13.0"},
    }


def timed(part, name, ours, torchs, day=1, **more):
    return {"part": part, "name": name, "times": {"cobnut": [ours] * 3, "torch": [torchs] * 3}, "run": run(day)} | more


def failed(part, name, day=1):
    return {"part": part, "name": name, "error": "RuntimeError: it | broke", "run": run(day)}


def side(rate, rhat=1.001, cold=2.0):
    runs = [{"seed": 1, "ess": 1000.0, "rhat": rhat, "seconds": 1000 / rate, "divergences": 0, "steps": 7.0}]
    tries = [{"seconds": cold, "draws": 1000, "ess": 1000.0, "rhat": rhat}]
    return {"runs": runs, "compile_seconds": 1.0, "cold": tries, "version": "peer 1.0"}


def contest(model, peer, ours, theirs, day=1, **more):
    facts = {"part": "nuts", "name": f"{model}, {peer}", "model": model, "sampler": peer, "shortened": False}
    lengths = {"chains": 4, "warmup": 1000, "draws": 1000}
    return facts | lengths | {"ours": ours, "theirs": theirs, "run": run(day)} | more
