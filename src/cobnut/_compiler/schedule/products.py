"""Finds the sums that are matrix products, and makes each a step of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cobnut._compiler.build.externals import is_strided
from cobnut._compiler.costs import LARGE_PRODUCT
from cobnut._compiler.ir.evaluate import is_table
from cobnut._compiler.ir.expr import size
from cobnut._compiler.schedule.steps import Fill, Loop, Multiply, Repeat, Step, Write


def with_products(steps: Sequence[Step]) -> list[Step]:
    found = [each for step in steps for each in _split(step)]
    overwritten = {step.writes[0].target for step in found if isinstance(step, Multiply)}
    return [step for step in found if not (isinstance(step, Fill) and step.target in overwritten)]


def _split(step: Step) -> Iterator[Step]:
    if isinstance(step, Repeat) and not step.side_by_side:
        yield step._replace(body=with_products(step.body))
    elif isinstance(step, Loop) and len(step.order) == 3 and size(step.order) >= LARGE_PRODUCT:
        products = {write: product for write in step.writes if (product := _as_product(write))}
        yield from products.values()
        if others := [write for write in step.writes if write not in products]:
            yield replace(step, writes=others)
    else:
        yield step


def _as_product(write: Write) -> Multiply | None:
    if write.operation != "SUM" or write.target.op != "reduction" or len(write.indices) != 2 or write.value.op != "mul":
        return None
    row, column = (index.attr for index in write.indices)
    (inner,) = set(write.domain) - write.kept
    factors = write.value.args
    if {each.axes for each in factors} != {frozenset([row, inner]), frozenset([inner, column])}:
        return None
    if not all(is_strided(each) if each.varies else is_table(each) for each in factors):
        return None
    return Multiply((row, inner, column), column, [write])
