"""nutpie's NUTS on stanli's log density, through the BridgeStan interface that both speak."""

import time

import numpy as np
import nutpie
import pyarrow
import stanli
from common import PARAMETERS, Job, Result, stan_programs
from nutpie.compile_stan import CompiledStanModel

MODELS = stan_programs()


def prepare(job: Job):
    code = MODELS[job.model].read_text()
    # nutpie has no public way to load a library that it did not build. stanli's one library takes
    # the program inside the data, as `stanli.bridgestan_model` arranges.
    library = nutpie._lib.StanLibrary(stanli._runtime_lib_path())
    # Only the compiler's half of fast mode can be had this way: the run time's half has no switch in BridgeStan.
    program = {"build_id": stanli.build_id(), "mir": stanli.stan_to_mir(code, fast_math=True), "name": job.model}
    model = CompiledStanModel(dims={}, _coords={}, code=code, data=None, library=library, model=None)
    return sampler(job, model.with_data(**job.data, __stanli=program))


def to_numpy(column) -> np.ndarray:
    """An Arrow column of numbers as (row,), or of equally long lists as (row, element)."""
    column = pyarrow.array(column)
    if pyarrow.types.is_nested(column.type):
        return column.flatten().to_numpy().reshape(len(column), -1)
    return column.to_numpy(zero_copy_only=False)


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
            return np.stack([to_numpy(chain.column(name))[-job.draws :] for chain in chains])

        parameters = {name: kept(draws, name) for name in PARAMETERS[job.model]}
        return Result(parameters, seconds, kept(stats, "diverging").sum(), kept(stats, "n_steps").sum())

    return sample
