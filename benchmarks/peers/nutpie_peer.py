"""nutpie's NUTS on stanli's log density, through the BridgeStan interface that both speak."""

import time

import numpy as np
import nutpie
import stanli
from common import PARAMETERS, Job, Result
from nutpie.compile_stan import CompiledStanModel
from stanli_peer import MODELS


def prepare(job: Job):
    code = MODELS[job.model].read_text()
    # nutpie has no public way to load a library that it did not build. stanli's one library takes
    # the program inside the data, as `stanli.bridgestan_model` arranges.
    library = nutpie._lib.StanLibrary(stanli._runtime_lib_path())
    program = {"build_id": stanli.build_id(), "mir": stanli.stan_to_mir(code), "name": job.model}
    model = CompiledStanModel(dims={}, _coords={}, code=code, data=None, library=library, model=None)
    return sampler(job, model.with_data(**job.data, __stanli=program))


def sampler(job: Job, compiled):
    """A function from a seed to a Result, for any model that nutpie has compiled."""

    def sample(seed: int) -> Result:
        start = time.perf_counter()
        # The raw trace leaves out the conversion to ArviZ, which is no part of sampling.
        trace = nutpie.sample(
            compiled,
            chains=job.chains,
            tune=job.warmup,
            draws=job.draws,
            seed=seed,
            cores=1,
            save_warmup=False,
            progress_bar=False,
            return_raw_trace=True,
        )
        seconds = time.perf_counter() - start
        draws, stats = trace.get_arrow_trace()

        def kept(chains, name):
            return np.array([chain.column(name).to_pylist()[-job.draws :] for chain in chains])

        parameters = {name: kept(draws, name) for name in PARAMETERS[job.model]}
        return Result(parameters, seconds, kept(stats, "diverging").sum(), kept(stats, "n_steps").sum())

    return sample
