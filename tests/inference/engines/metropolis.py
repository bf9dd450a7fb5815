"""Random-walk Metropolis, a second sampler for the engines. docs/architecture.md shows the same one."""

import math

import torch

from cobnut._inference.engines.sampler import Sampler, Statistic
from cobnut._inference.engines.state import Field

METROPOLIS = Sampler(
    source="""
    FUNCTION void prepare_step(Chain *c, const Settings *s, Vectors v) {
        GLOBAL const real *draw = stored(v, DRAW);
        FOR_LANES(i, DIM) {
            const wide noise = normal(s->seed, i, 0, c->iteration, c->id);
            v.position[i] = c->iteration ? draw[i] + noise : starting_value(v, i, noise);
        }
    }

    FUNCTION int finish_step(Chain *c, const Settings *s, Vectors v, wide log_density, int solver_failed) {
        GLOBAL real *draw = stored(v, DRAW);
        const Bits bits = philox(s->seed, 0, 1, c->iteration, c->id);
        c->accepted = log(uniform(bits.x, bits.y)) < log_density - c->log_density;
        if (c->accepted) c->log_density = log_density;
        FOR_LANES(i, DIM) draw[i] = v.position[i] = c->accepted ? v.position[i] : draw[i];
        return end_iteration(c, s, v);
    }
    """,
    state=[Field("wide", "log_density", start=-math.inf), Field("int", "accepted")],
    stored_vectors={"draw": 1},
    statistics=[Statistic("lp", torch.float64, "c->log_density"), Statistic("accepted", torch.bool, "c->accepted")],
)
