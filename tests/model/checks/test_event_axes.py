"""A name in `dims` whose length happens to be that of the prior's event."""

import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._density.traced import TracedModel

X = torch.linspace(-1, 1, 7, dtype=torch.float64)
COUNTS = torch.tensor([[5.0, 1, 0], [2, 2, 2], [0, 1, 5]])
DATA = {"group": list("abcabca"), "x": X, "y": [0, 1, 2, 2, 1, 0, 0]}


def of_use(use, dims="group"):
    def model(m, group, x, y):
        p = m.param("p", D.Dirichlet(torch.ones(3)), dims=dims)
        b = m.param("b", D.MultivariateNormal(torch.zeros(3), torch.eye(3)), dims=dims)
        use(m, p, b, group, x, y)

    return model


ONE_FOR_EACH = {
    "classes": lambda m, p, b, g, x, y: m.observe("y", D.Categorical(p[g]), y),
    "logits": lambda m, p, b, g, x, y: m.observe("y", D.Categorical(logits=b[g]), y),
    "both": lambda m, p, b, g, x, y: m.observe("y", D.Categorical(logits=p[g].log() + b[g]), y),
    "added": lambda m, p, b, g, x, y: m.add(D.Categorical(p[g]).log_prob(y)),
    "slopes": lambda m, p, b, g, x, y: m.observe("y", D.Normal(b[g][..., 0] + b[g][..., 1] * x, 1), y),
}
ONE_VECTOR = {
    "labels": lambda m, p, b, g, x, y: m.observe("g", D.Categorical(p), g),
    "effects": lambda m, p, b, g, x, y: m.observe("y", D.Normal(b[g] + p[g] * x, 1), y),
    "added effects": lambda m, p, b, g, x, y: m.add(D.Normal(b[g], 1).log_prob(y)),
    "by hand": lambda m, p, b, g, x, y: m.add(p[g].log()),
    "a total": lambda m, p, b, g, x, y: m.observe("y", D.Normal((p * b).sum(), 1), y),
    "counts": lambda m, p, b, g, x, y: m.observe("n", D.Multinomial(6, p), COUNTS, dims=(None, "group")),
    "columns": lambda m, p, b, g, x, y: m.add(D.Normal(b[g], 1).log_prob(torch.zeros(3, 1))),
}


@pytest.mark.parametrize("name", ONE_FOR_EACH)
def test_a_vector_that_is_used_as_one_for_each_group_is_refused(name):
    with pytest.raises(ValueError, match=r"single vector along 'group'.*dims=\('group', None\)"):
        TracedModel(of_use(ONE_FOR_EACH[name]), DATA, torch.float64)
    assert TracedModel(of_use(ONE_FOR_EACH[name], ("group", None)), DATA, torch.float64).shapes["p"] == (3, 3)


@pytest.mark.parametrize("name", ONE_VECTOR)
def test_a_name_still_labels_a_single_vector(name):
    assert TracedModel(of_use(ONE_VECTOR[name]), DATA, torch.float64).shapes["p"] == (3,)


@pytest.mark.parametrize("dims", [None, "group"])
def test_a_table_with_a_row_for_each_group_is_not_pooled(dims):
    def model(m, counts):
        m.observe("n", D.Multinomial(6, m.param("p", D.Dirichlet(torch.ones(3)), dims="group")), counts, dims=dims)

    labels = {"group": list("abc")}
    data = cn.Data({"counts": COUNTS}, coords=labels) if dims else labels | {"counts": COUNTS}
    with pytest.raises(ValueError, match="single vector along 'group'"):
        TracedModel(model, data, torch.float64)


def test_the_prior_refuses_it_too():
    with pytest.raises(ValueError, match="single vector along 'group'"):
        cn.sample_prior(of_use(ONE_FOR_EACH["classes"]), DATA, device="cpu")


def test_a_square_table_may_say_that_the_levels_are_its_columns():
    def model(m, counts):
        b = m.param("b", D.MultivariateNormal(torch.zeros(3), torch.eye(3)), dims="day")
        m.observe("n", D.Normal(b, 1), counts, dims=(None, "day"))

    assert TracedModel(model, {"day": list("abc"), "counts": COUNTS}, torch.float64).shapes["b"] == (3,)


def test_the_rows_of_a_transition_matrix_are_not_taken_for_its_classes():
    def model(m, state):
        p = m.param("p", D.Dirichlet(torch.ones(3)), dims="state")
        m.observe("next", D.Categorical(p[state[:-1]]), state[1:])

    with pytest.raises(ValueError, match="single vector along 'state'"):
        TracedModel(model, {"state": DATA["group"]}, torch.float64)
