"""Plants a bug in a sampler's C, by the name of the function that it goes into."""

import contextlib
import re
from unittest import mock

from cobnut._inference.engines.engine import Engine


def with_body(source, function, body):
    """`source`, with `body` in the place of that function's own."""
    head = re.search(rf"FUNCTION [^(;]*\b{function}\([^)]*\)\s*\{{", source)
    assert head, f"The sampler has no function {function!r}."
    depth = 1
    for brace in re.finditer(r"//.*|[{}]", source[head.end() :]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return source[: head.end()] + body + source[head.end() + brace.start() :]


@contextlib.contextmanager
def planted(function, body=""):
    def source(engine, kernel, sound=Engine._source):
        return with_body(sound(engine, kernel), function, body)

    with mock.patch.object(Engine, "_source", source):
        yield
