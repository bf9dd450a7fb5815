"""Makes one source of several that differ only in their numbers, which the kernel then reads from each fit's tables."""

from collections.abc import Sequence

from cobnut._compiler.emit.template import Template


def merge(templates: Sequence[Template]) -> tuple[str, list[dict[str, list[float]]]]:
    """For templates of one structure: the common source, and for each the numbers to put just before each table.

    They lie at negative indices, so that the offsets within a table stay as they are. A number on which all templates
    agree stays in the source, where the C compiler can use it.
    """
    slots: dict[str, dict[tuple[float, ...], int]] = {"scalars": {}, "reals": {}, "indices": {}}

    def spelled(values: tuple[float, ...]) -> str:
        if len(set(values)) == 1:
            return repr(values[0])
        table = "indices" if isinstance(values[0], int) else "scalars"
        slot = slots[table].setdefault(values, len(slots[table]) + 1)
        return f"{table}[-{slot}]"

    by_hole = zip(*(template.numbers for template in templates), strict=True)
    source = templates[0].filled(map(spelled, by_hole))
    return source, [
        {table: [values[place] for values in reversed(own)] for table, own in slots.items()}
        for place in range(len(templates))
    ]
