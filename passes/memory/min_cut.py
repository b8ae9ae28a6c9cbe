"""The cheapest way to give backward its values: each is either saved, or made again from others."""

import functools

import networkx

Facts = tuple[int | None, int | None, bool, tuple[int, ...]]
"""A node's cost to save and to repeat, None if it can't be; whether backward reads it; and its inputs, by position."""


@functools.lru_cache(maxsize=256)
def repeated_at_least_cost(nodes: tuple[Facts, ...]) -> frozenset[int]:
    """A minimum cut between forward and backward. Equal blocks ask the same."""
    network: networkx.DiGraph = networkx.DiGraph()
    network.add_nodes_from(("forward", "backward"))
    relevant = {place for place, facts in enumerate(nodes) if facts[2]}
    for place in reversed(range(len(nodes))):
        if place not in relevant:
            continue
        saving, repeating, is_read, inputs = nodes[place]
        made, kept = (place, "made"), (place, "kept")
        # An edge without a capacity can't be cut.
        network.add_edge(made, kept, **({} if saving is None else {"capacity": saving}))
        if repeating != 0:
            network.add_edge("forward", made, **({} if repeating is None else {"capacity": repeating}))
        if is_read:
            network.add_edge(kept, "backward")
        if repeating is not None:
            relevant.update(inputs)
            network.add_edges_from(((source, "kept"), made) for source in inputs)
    flow = networkx.algorithms.flow.boykov_kolmogorov
    _, (_, repeated) = networkx.minimum_cut(network, "forward", "backward", flow_func=flow)
    return frozenset(place for place in relevant if (place, "made") in repeated)
