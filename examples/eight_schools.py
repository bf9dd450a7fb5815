"""Did coaching raise test scores? Eight schools each estimated its effect, with a known standard error.

The figures are from Rubin (1981), "Estimation in parallel randomized experiments",
Journal of Educational Statistics 6(4).
"""

import cobnut as cn
from cobnut import distributions as D


def eight_schools(m: cn.Model, school, effect, standard_error):
    mu = m.param("mu", D.Normal(0, 5))
    tau = m.param("tau", D.HalfCauchy(5))
    z = m.param("z", D.Normal(0, 1), dims="school")
    theta = m.record("theta", mu + tau * z, dims="school")
    m.observe("effect", D.Normal(theta[school], standard_error), effect)
