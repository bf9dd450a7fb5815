"""The nodes that some results need, in an order in which they can be computed."""

from collections.abc import Iterable

from cobnut._stan.dataflow.graph import Graph, Node


def needs_of(graph: Graph, roots: Iterable[Node]) -> dict[Node, list[Node]]:
    """What each node reads, for the roots and all behind them. Their arguments are resolved on the way."""
    needs: dict[Node, list[Node]] = {}
    waiting = list(dict.fromkeys(roots))
    seen = set(waiting)
    for node in waiting:
        node.args = list(map(graph.resolved, node.args))
        needs[node] = list(dict.fromkeys(each for arg in node.args for each in graph.sources(arg)))
        waiting += (new := [each for each in needs[node] if each not in seen])
        seen.update(new)
    return needs


def components(needs: dict[Node, list[Node]]) -> list[list[Node]]:
    """The strongly connected components, each after those that it reads (Tarjan, 1972)."""
    found: list[list[Node]] = []
    places: dict[Node, int] = {}  # On the stack; beyond any once the node's component is found.
    lowest: dict[Node, int] = {}
    stack: list[Node] = []
    for root in needs:
        path = [] if root in places else [(root, iter(needs[root]))]
        while path:
            node, rest = path[-1]
            if node not in places:
                places[node] = lowest[node] = len(stack)
                stack.append(node)
            if (source := next((each for each in rest if each not in places), None)) is not None:
                path.append((source, iter(needs[source])))
                continue
            path.pop()
            lowest[node] = min([lowest[node], *(lowest[each] for each in needs[node])])
            if lowest[node] == places[node]:
                found.append(stack[places[node] :])
                del stack[places[node] :]
                lowest.update(dict.fromkeys(found[-1], len(needs)))
    return found
