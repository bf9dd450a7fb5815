"""Models that reach each step that the compiler can emit, each function in its headers, and each kind of metric."""

import torch

import cobnut as cn
from cobnut import distributions as D

DATA = {"group": (torch.arange(700) % 100 - 50).clamp(min=0), "y": torch.linspace(-2, 2, 700)}


def correlated(m):
    x = m.param("x", D.Normal(0, 1), shape=11)
    m.add(-5 * m.record("total", x.cumsum(0))[-1] ** 2)


def everything(m, group, y):
    effect = m.param("effect", D.Normal(0, 1), shape=50)
    weights = m.param("weights", D.Dirichlet(torch.ones(40)))
    shape = m.param("shape", D.Gamma(2, 1))
    m.record("best", effect.argmax())
    m.observe("y", D.StudentT(shape, effect[group], weights.max()), y, mask=y > -1)
    m.add((effect[:, None] * weights).logsumexp(1) + effect[(effect > 0).long()] + effect.logcumsumexp(0))
    m.add(effect.tanh().prod() - (y * shape).cumsum(0).square().mean() / 1e6)
    m.add((effect[:10, None] * weights).sin().sum(1).cos())
    special = torch.special
    m.add(special.log_ndtr(shape) + special.ndtri(weights[0]) + weights[1].erfinv() - shape.i0() + shape.digamma())
    m.add(torch.polygamma(2, shape) + torch.igamma(torch.tensor(2.0), shape))

    root = effect[:25].view(5, 5)
    matrix = root @ root.T + torch.eye(5)
    m.add(D.MultivariateNormal(weights[:5], matrix).log_prob(y[:5]) + torch.linalg.solve(matrix + root / 9, y[:5]))
    m.add(cn.scan(lambda carry, x: ((matrix @ carry + x).tanh(), carry.sum()), weights[:5], y[:4])[1])
    m.add(cn.scan(lambda carry, x: (carry * weights[2] + x, carry), shape, y[:9])[1] / 9)
    m.add(cn.odeint(lambda t, z: -weights[3] * z, shape, [0.0, 0.1, 0.2], rtol=1e-3, method="explicit"))


def loops(m, group, y):
    """Members side by side, a parallel scan, and a carry that is changed in place."""
    move, rates = m.param("move", D.Normal(0, 1), shape=(3, 3)), m.param("rates", D.Normal(0, 1), shape=35)
    emissions = y[:420].view(4, 35, 3) * rates[:, None]
    m.add(cn.scan(lambda a, e: ((a[..., None] + move).logsumexp(-2) + e, None), emissions[0], emissions)[0] / 99)
    m.add(-cn.odeint(lambda t, z: -rates.exp() * z, torch.ones(35), [0.0, 0.1], rtol=1e-3, method="explicit"))
    m.add(-cn.scan(lambda h, x: (h * move[0, 0].tanh() + x, h), rates[0], y[:150])[1].square() / 999)
    m.add(-cn.scan(lambda r, k: (r.index_put((k,), r[k + 1].sin()), None), rates, group[50:55])[0].square())


def covariances(m, group, y):
    """Sweeps of several matrices at once, and of one with more tiles than a warp has lanes."""
    x = m.param("x", D.Normal(0, 1), shape=(45, 2))
    for roots in (x.view(9, 5, 2), x):
        size = roots.shape[-2]
        m.add(D.MultivariateNormal(roots[..., 0], roots @ roots.mT + torch.eye(size)).log_prob(y[:size]))


def layers(m, group, y):
    """Tiles of rows, with sums of each kind and a last tile that overlaps; and a product outside any tile."""
    first, second = m.param("first", D.Normal(0, 1), shape=(5, 17)), m.param("second", D.Normal(0, 1), shape=(17, 9))
    hidden = ((y[:290, None] * torch.arange(5)).sin() @ first + m.param("bias", shape=17)).tanh()
    m.observe("class", D.Categorical(logits=hidden @ second), group[:290] % 9)
    square = m.param("square", D.Normal(0, 1), shape=(37, 13))
    m.add((square @ square.T).sin())


def two_modes(m):
    """A run on it surveys and jumps."""
    m.param("side", D.Mixture(D.Categorical(torch.ones(2)), [D.Normal(-3, 0.02), D.Normal(3, 1)]))
    m.param("x", D.Normal(0, 1), shape=4)


def two_modes_and_a_wall(m):
    """Even a few dozen draws meet the wall, and so refine a step."""
    two_modes(m)
    m.add(-1000 * (m.param("w", D.Normal(0, 1)) - 0.5).relu().square())


_ROWS = torch.arange(16_500)
CROSSED = {"person": _ROWS**2 % 1201, "item": (_ROWS % 97 - 40).clamp(min=0), "y": (_ROWS % 3 == 0).double()}


def crossed(m, person, item, y):
    """Large enough that the batched engine takes the rows in tiles, and has stages side by side."""
    ability, difficulty = m.param("ability", D.Normal(0, 1), shape=1201), m.param("difficulty", shape=57)
    m.add((m.param("other", shape=3000).exp() + 1).log().sin())
    m.observe("y", D.Bernoulli(logits=ability[person] - difficulty[item]), y)
