"""A read or a write at an index within a scan costs one element."""

import pytest
import torch

import cobnut as cn
from tests.compiler.checks import assert_matches_eager
from tests.loops.paths import elements_written, on_runners, steps_of

STEPS = 40
Y = torch.sin(torch.arange(STEPS, dtype=torch.float64) * 1.3)
FIRST, SECOND = torch.arange(STEPS) * 7 % 11, torch.arange(STEPS) * 3 % 11  # At some steps they are equal.


def read(table):
    return cn.scan(lambda h, t: ((h * table[t] + table[t // 2].exp()).sin(), h), table[0], torch.arange(STEPS))[1]


def ratings(start):
    def step(rating, game):
        first, second, result = game
        surprise = result - (rating[first] - rating[second]).sigmoid()
        rating[first] += surprise
        rating[second] -= surprise * rating[first].clone().cos()
        return rating, surprise

    return cn.scan(step, start, (FIRST, SECOND, Y))


def rows(start):
    def step(table, x):
        table[x[0]] = (table[x[1]].flip(0) * x[2]).tanh()
        return table, table[x[1], 0]

    return cn.scan(step, start.view(-1, 5), (FIRST, SECOND, Y))


def two_indices(start):
    def step(table, x):
        table[x[0], x[1] % 5] = table[x[1]].clone().logsumexp(0) * x[2]
        return table, None

    return cn.scan(step, start.view(-1, 5), (FIRST, SECOND, Y))[0]


def lags(start):
    def step(carry, y):
        values, t = carry
        values[t + 2] = (values[t + torch.arange(2)].sum() / 3 + y).sin()
        return (values, t + 1), None

    return cn.scan(step, (start, torch.tensor(0)), Y)[0][0]


def whole_history(start):
    return cn.scan(lambda h, x: (h.index_put((x[0],), h[x[1]].sin()), h), start, (FIRST, SECOND))[1]


def index_from_the_carry(start):
    return cn.scan(lambda h, y: (h.index_put((h.argmax(),), y - 2), h.max()), start, Y)[1]


def scalar_from_a_shifted_window(start):
    def step(carry, y):
        window, total = carry
        return (torch.cat([(total + y).sin()[None], window[:-1]]), total / 2 + window[3]), total

    return cn.scan(step, (start, start[0]), Y)[1]


def scalar_from_a_written_element(start):
    def step(carry, x):
        values, total = carry
        return (values.index_put((x[0],), total.sin()), total / 2 + values[0] * values[x[0]]), total

    return cn.scan(step, (start, start[0]), (FIRST,))[1]


CHEAP = [read, ratings, rows, two_indices, lags]
OTHERS = [whole_history, index_from_the_carry, scalar_from_a_shifted_window, scalar_from_a_written_element]
CASES = {each.__name__: each for each in CHEAP + OTHERS}


@pytest.mark.slow_except("fused-cpu-ratings")
@on_runners(CASES, everywhere=["ratings", "rows", "scalar_from_a_written_element"])
def test_indexed_scans_match_eager(name, runner):
    assert_matches_eager(CASES[name], [(60,)], **runner)


@pytest.mark.parametrize("function", CHEAP)
def test_a_step_does_not_cost_the_whole_length(function):
    short, long = (elements_written(steps_of(function, [(length,)])) for length in (1000, 2000))
    assert long - short < 1000 * STEPS / 2
