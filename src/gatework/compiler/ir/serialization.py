"""Serialize a graph to a string, so that an exported program is self-contained."""

import functools
import json

from gatework.compiler.ir.graph import SCATTERS, Graph, Node, intern_graph, intern_node, topological_sort
from gatework.compiler.ir.index_map import IndexMap

_FORMAT_VERSION = 1


@functools.lru_cache(maxsize=256)
def serialize_graph(graph: Graph) -> str:
    indices = {n: i for i, n in enumerate(topological_sort(graph.outputs + graph.next_states))}
    nodes = [[n.op, [indices[arg] for arg in n.args], n.width, n.attr] for n in indices]
    results = [[indices[n] for n in group] for group in (graph.outputs, graph.next_states)]
    # Replace double quotes, which some of torch's graph printers do not escape.
    text = json.dumps([_FORMAT_VERSION, graph.inputs, graph.operands, nodes, *results], separators=(",", ":"))
    return text.replace('"', "|")


@functools.lru_cache(maxsize=256)
def deserialize_graph(text: str) -> Graph:
    version, *parts = json.loads(text.replace("|", '"'))
    if version != _FORMAT_VERSION:
        raise RuntimeError(
            f"The exported graph has format version {version}, but this Gatework reads version "
            f"{_FORMAT_VERSION}. Export the program again."
        )
    inputs, operands, records, outputs, states = parts
    nodes: list[Node] = []
    for op, args, width, attr in records:
        if op == "view" or op in SCATTERS:
            attr = IndexMap(tuple(attr[0]), tuple(attr[1]), *attr[2:])
        nodes.append(
            intern_node(op, [nodes[i] for i in args], width, tuple(attr) if type(attr) is list else attr)
        )
    return intern_graph(
        tuple(inputs),
        tuple(map(tuple, operands)),
        tuple(nodes[i] for i in outputs),
        tuple(nodes[i] for i in states),
    )
