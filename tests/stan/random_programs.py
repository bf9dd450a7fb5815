"""Random programs whose loops read and write shared arrays in every order, under branches of both kinds."""

import operator
import random

import torch

from cobnut._stan.syntax import nodes as n

SIZE = 6

_HEAD = f"""
functions {{
  real first_above(vector x, real level) {{
    for (i in 1:rows(x)) if (x[i] > level) return x[i] * i;
    return -level;
  }}
}}
transformed data {{
  array[{SIZE}] int g = {{3, 1, 3, 6, 2, 1}};
  vector[{SIZE}] d = [0.3, -1.2, 0.8, 2.1, -0.4, 0.1]';
}}
parameters {{ vector[{SIZE}] p; real a; }}
model {{
  vector[{SIZE}] x = p;
  vector[{SIZE}] y = d;
  matrix[{SIZE}, {SIZE}] m = p * d';
  real s = a;
  real t = 0.5;
  int k = 1;
"""
_TAIL = f"""  target += sum(sin(x) .* d) + sum(cos(y + p)) + d' * m * linspaced_vector({SIZE}, -1, 1);
  target += s * a + t + k * a;
}}"""


class _Writer:
    def __init__(self, seed):
        self.random, self.count = random.Random(seed), 0

    def pick(self, *makers):
        return self.random.choice(makers)()

    def index(self, loops):
        i = self.random.choice(loops) if loops else str(self.random.randint(1, SIZE))
        lags = [f"max({i} - 1, 1)", f"min({i} + 1, {SIZE})", f"max({i} - 2, 1)"]
        return self.random.choice([i, i, i, *lags, f"g[{i}]", f"{SIZE + 1} - {i}", f"k % {SIZE} + 1", "2"])

    def place(self, loops):
        vectors = [f"{name}[{self.index(loops)}]" for name in "xyxy"]
        return self.random.choice([*vectors, "s", "t", f"m[{self.index(loops)}, {self.index(loops)}]"])

    def real(self, loops, depth=2):
        def inner():
            return self.real(loops, depth - 1)

        if not depth:
            return self.random.choice([self.place(loops), self.place(loops), f"p[{self.index(loops)}]", "a", "0.7"])
        return self.pick(
            inner,
            lambda: f"0.5 * ({inner()} + {inner()})",
            lambda: f"sin({inner()}) * d[{self.index(loops)}]",
            lambda: f"tanh({inner()}) * {inner()}",
            lambda: f"({self.condition(loops)} ? {inner()} : {inner()})",
            lambda: f"{self.random.choice(['mean', 'log_sum_exp'])}(x[1:{self.index(loops)}])",
            lambda: f"0.1 * first_above(y, {inner()} + 0.0123)",
        )

    def condition(self, loops):
        return self.pick(
            lambda: f"d[{self.index(loops)}] > 0",
            lambda: f"g[{self.index(loops)}] == 1",
            lambda: f"{self.place(loops)} > 0.0371",
            lambda: f"(d[{self.index(loops)}] > 0 && {self.place(loops)} < 0.217)",
        )

    def loop(self, loops, depth):
        self.count += 1
        i, ends = f"i{self.count}", [f"1:{SIZE}", f"2:{SIZE}", f"1:{self.index(loops)}", f"{self.index(loops)}:4"]
        return f"for ({i} in {self.random.choice(ends)}) {self.block([*loops, i], depth - 1)}"

    def statement(self, loops, depth):
        makers = [
            *[lambda: f"{self.place(loops)} = {self.real(loops)};"] * 4,
            lambda: f"{self.place(loops)} += 0.3 * {self.real(loops)};",
            lambda: f"target += sin({self.real(loops)});",
            lambda: f"if (d[{self.index(loops)}] > 0) k += g[{self.index(loops)}];",
        ]
        if depth:
            makers += [lambda: self.loop(loops, depth)] * 2
            makers += [
                lambda: (
                    f"if ({self.condition(loops)}) {self.block(loops, depth - 1)} else {self.block(loops, depth - 1)}"
                )
            ]
        if loops and self.random.random() < 0.3:
            makers += [lambda: f"if ({self.condition(loops)}) {self.random.choice(['break', 'continue'])};"]
        return self.pick(*makers)

    def block(self, loops, depth):
        return "{\n" + "\n".join(self.statement(loops, depth) for _ in range(self.random.randint(1, 3))) + "\n}"


def random_program(seed):
    return f"{_HEAD}{_Writer(seed).loop([], 2)}\n{_TAIL}"


_FUNCTIONS = {
    "add": operator.add, "subtract": operator.sub, "minus": operator.neg, "modulus": operator.mod,
    "min": min, "max": max,
    "logical_gt": operator.gt, "logical_lt": operator.lt, "logical_eq": operator.eq, "rows": len,
    "logical_and": lambda a, b: a and b, "elt_multiply": operator.mul, "transpose": lambda x: x, "sin": torch.sin,
    "cos": torch.cos, "tanh": torch.tanh, "sum": torch.sum, "mean": torch.mean,
    "log_sum_exp": lambda x: x.logsumexp(0),
    "linspaced_vector": lambda count, low, high: torch.linspace(low, high, count, dtype=torch.float64),
}  # fmt: skip


class _Leaves(Exception):
    pass


class InOrder:
    """Runs such a program one statement at a time, as Stan does. It shares only the parser with cobnut."""

    def __init__(self, program, q):
        self.names, self.target = {"p": q[:SIZE], "a": q[SIZE]}, 0
        self.run(n.Block(None, program.blocks["transformed data"] + program.blocks["model"]))

    def value(self, node):
        match node:
            case n.Number(value=value):
                return value if isinstance(value, int) else torch.tensor(value, dtype=torch.float64)
            case n.Variable():
                return self.names[node.name]
            case n.Collection():
                return torch.stack([torch.as_tensor(self.value(each)) for each in node.elements])
            case n.Choice():
                return self.value(node.if_true if self.value(node.condition) else node.if_false)
            case n.Indexing():
                return self.value(node.container)[self.indices(node)]
            case n.Operation(name="multiply", operands=[left, right]):
                a, b = self.value(left), self.value(right)
                return a * b if left.type.is_scalar else torch.outer(a, b) if node.type.axes == 2 else a @ b
            case n.Call(function=n.Function() as function):
                outer = self.names
                self.names = {
                    each.name: self.value(given) for each, given in zip(function.arguments, node.arguments, strict=True)
                }
                try:
                    self.run(function.body)
                except _Leaves as leaving:
                    self.names = outer
                    return leaving.args[0]
        return _FUNCTIONS[node.name](*map(self.value, getattr(node, "operands", None) or node.arguments))

    def indices(self, node):
        return tuple(
            slice(int(self.value(each.first)) - 1, int(self.value(each.last)))
            if isinstance(each, n.Slice)
            else int(self.value(each)) - 1
            for each in node.indices
        )

    def run(self, node):
        match node:
            case n.Block():
                for each in node.statements:
                    self.run(each)
            case n.Declaration():
                self.names[node.name] = self.value(node.value)
            case n.Assignment(target=target):
                new = self.value(node.value) + (self.value(target) if node.operator else 0)
                if isinstance(target, n.Indexing):
                    whole = self.value(target.container).clone()
                    whole[self.indices(target)] = new
                    target, new = target.container, whole
                self.names[target.name] = new
            case n.Increment():
                self.target = self.target + self.value(node.value)
            case n.If():
                self.run(node.if_true if self.value(node.condition) else node.if_false)
            case n.Return() | n.Jump():
                raise _Leaves(node.kind if isinstance(node, n.Jump) else self.value(node.value))
            case n.For():
                self.loop(node)

    def loop(self, node):
        index = int(self.value(node.over.first))
        while index <= self.value(node.over.last):
            self.names[node.variable.name], index = index, index + 1
            try:
                self.run(node.body)
            except _Leaves as leaving:
                if not isinstance(leaving.args[0], str):
                    raise
                if leaving.args[0] == "break":
                    return
