"""Deciding which nodes are stored, and which of them share a loop."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Iterable

import numpy as np

from gradrules.program.engines.native import graph as g
from gradrules.program.engines.native import templates
from gradrules.program.engines.native.graph import Buffer, GraphNode, Group

_FITS_CACHE = 4096  # elements; below this, storing a value is cheaper than computing it again
_MAX_RECOMPUTED = 10  # the cost of a formula that several kernels may each compute
_PRICE_OF_GATHER = _MAX_RECOMPUTED + 1
_MAX_FORMULA = 64  # the arithmetic in one lazy node
_MAX_NESTS = 27  # into which cuts may divide one kernel
_MAX_LOOP_BODY = 96  # the arithmetic in one kernel
_LOOK_BACK = 6  # groups; a short memory keeps the groups of a repeated loop body alike
_BLOCK = (24, 96)  # scalar operations in one kernel
_MANY = 1 << 20  # the uses of a node that is broadcast
_POINTWISE = (g.MapNode, g.ReduceNode, g.GuardNode, g.CallNode)


def schedule(nodes: list[GraphNode], results: list[GraphNode], fuse: bool) -> list[Group]:
    """Groups in the order in which they run. A Python call is a group of its own."""
    nodes = _count_uses(nodes, results)
    # A node that is stored late, for a later reader's sake, changes what its earlier ones read.
    while any([_decide(node, fuse) for node in nodes]):  # noqa: C419
        pass
    groups = _group(
        [node for node in nodes if node.stored and not isinstance(node, g.SourceNode)], fuse
    )
    groups = [block for group in groups for block in _cut(group)]
    for group in groups:
        for node in group.nodes:
            node.group = group
    _give_memory(groups, results)
    return groups


def _count_uses(nodes: list[GraphNode], results: list[GraphNode]) -> list[GraphNode]:
    """Returns the nodes that are needed."""
    for node in results:
        node.uses += 1
        node.last_use = len(nodes)
        node.stored = True
    needed = []
    for node in reversed(nodes):
        if not node.uses and not isinstance(node, (g.GuardNode, g.PythonNode)):
            if not (isinstance(node, g.CallNode) and node.has_effects):
                continue
        needed.append(node)
        weight = 1
        if isinstance(node, g.ViewNode) and not node.stored:
            repeats = math.prod(node.shape) > math.prod(node.inputs[0].shape)
            weight = _MANY if repeats else node.uses
        elif isinstance(node, g.WriteNode):
            node.inputs[0].overwritten = node.position
        for source in node.inputs:
            source.uses += weight
            source.last_use = max(source.last_use, node.position)
            if isinstance(node, g.PythonNode):
                g.as_window(source)[0].stored = True
    return needed[::-1]


def _decide(node: GraphNode, fuse: bool) -> bool:
    """Store the node, unless its readers had better compute it. True if it stored its inputs."""
    if isinstance(node, (g.SourceNode, g.PythonNode, g.ResultNode)):
        return False
    if isinstance(node, g.MapNode) and not node.shape and all(x.stored for x in node.inputs):
        node.stored, node.reads = True, dict.fromkeys(node.inputs, True)
        return False
    _summarise(node)
    late = []
    if node.cuts and _count_nests(node.cuts) > _MAX_NESTS:
        late = [source for source in node.inputs if source.cuts and not source.stored]
        for source in late:
            source.stored = True
        _summarise(node)
    # A lazy node must not be read after an update has changed the memory that it reads.
    if node.last_use >= node.expires:
        node.stored = True
    elif isinstance(node, (g.MapNode, g.PatchNode, g.GatherNode)):
        if not fuse or not node.shape or _arithmetic(node) > _MAX_FORMULA:
            node.stored = True
        elif node.uses > 1:
            is_small = math.prod(node.shape) <= _FITS_CACHE
            node.stored |= is_small or node.uses >= _MANY or node.cost > _MAX_RECOMPUTED
    return bool(late)


def _arithmetic(node: GraphNode) -> int:
    """A formula's cost without its library functions, which do not lengthen its loop."""
    return node.cost % templates.EXPENSIVE


def _summarise(node: GraphNode) -> None:
    """What the node's formula reads and costs, with its lazy inputs written out."""
    reads: dict[GraphNode, bool] = {}
    cost, expires = _PRICE_OF_GATHER * isinstance(node, g.GatherNode), math.inf
    if isinstance(node, g.MapNode):
        cost = templates.cost(node.template)
    cuts: set[tuple[int, int]] = set()
    for i, source in enumerate(node.inputs):
        aligned = isinstance(node, _POINTWISE) or (
            i == 0 if isinstance(node, g.PatchNode) else i > 0
        )
        if source.stored:
            reads[source] = aligned and reads.get(source, True)
            expires = min(expires, source.overwritten)
            continue
        for read, same_index in source.reads.items():
            reads[read] = aligned and same_index and reads.get(read, True)
        cost += source.cost
        expires = min(expires, source.expires)
        if source.cuts:
            cuts.update(_cuts_through(node, i, source.cuts))
    if isinstance(node, g.PatchNode):
        cost += 1
        cuts.update(
            (axis, at) for bounds in (node.starts, node.stops) for axis, at in enumerate(bounds)
        )
    node.reads, node.cost, node.expires = reads, cost, expires
    if cuts or node.cuts:
        shape = node.loop_shape
        node.cuts = frozenset((axis, at) for axis, at in cuts if 0 < at < shape[axis])


def _cuts_through(
    node: GraphNode, i: int, cuts: Iterable[tuple[int, int]]
) -> Iterable[tuple[int, int]]:
    """The cuts of an input, in the node's own indices."""
    if isinstance(node, g.PatchNode) and i == 1:
        return [(axis, at + node.starts[axis]) for axis, at in cuts]
    if not isinstance(node, g.ViewNode):
        return cuts
    moved = [(node.index[axis], at) for axis, at in cuts]
    return [
        (axis, -((start - at) // step) if step > 0 else (start - at) // -step + 1)
        for (axis, step, start), at in moved
        if axis >= 0
    ]


def _count_nests(cuts: frozenset[tuple[int, int]]) -> int:
    axes = [axis for axis, _ in cuts]
    return math.prod(axes.count(axis) + 1 for axis in set(axes))


def _group(stored: list[GraphNode], fuse: bool) -> list[Group]:
    groups: list[Group] = []
    barrier = 0  # nothing moves across a Python call
    for node in stored:
        shape = node.loop_shape
        if (
            isinstance(node, g.MapNode)
            and not shape
            and fuse
            and len(groups) > barrier
            and not groups[-1].shape
        ):
            node.group = groups[-1]  # the usual step of a scalar loop
            node.group.nodes.append(node)
            continue
        group = None
        if isinstance(node, (g.WriteNode, g.CallNode)):
            # A write comes after all that reads the old contents, and a call after every guard.
            if not shape and len(groups) > barrier and not groups[-1].shape:
                group = groups[-1]
        elif isinstance(node, g.EmptyNode):
            continue
        elif isinstance(node, g.ResultNode):
            node.group = node.inputs[0].group
            continue
        elif not isinstance(node, (g.PythonNode, g.ProductNode)):
            group = _joinable(node, groups, max(barrier, len(groups) - _LOOK_BACK))
        if group is None or not fuse:
            group = Group(shape, len(groups))
            group.open = not (shape and isinstance(node, (g.WriteNode, g.ProductNode)))
            groups.append(group)
        if isinstance(node, g.PythonNode):
            barrier = len(groups)
        group.nodes.append(node)
        group.cost += 1 + _arithmetic(node)
        if node.cuts:
            group.cuts |= node.cuts
        node.group = group
    return groups


def _joinable(node: GraphNode, groups: list[Group], first: int) -> Group | None:
    """A group from `first` on that can compute the node, after all that it reads is complete."""
    shape = node.loop_shape
    for read, same_index in node.reads.items():
        if read.group is not None:
            in_variable = not shape or (same_index and not isinstance(read, g.ReduceNode))
            first = max(first, read.group.index + (not in_variable))
    for group in groups[first:] if shape else reversed(groups[first:]):
        if group.shape == shape and group.open:
            if not shape or (
                group.cost < _MAX_LOOP_BODY and _count_nests(group.cuts | node.cuts) <= _MAX_NESTS
            ):
                return group
    return None


def _cut(group: Group) -> list[Group]:
    """Split a long run of scalar operations, so that what repeats gives equal kernels.

    Each cut falls where the next few operations hash lowest. That depends only on the code nearby,
    so it falls at the same place in each turn of a loop.
    """
    nodes, (shortest, longest) = group.nodes, _BLOCK
    if group.shape or len(nodes) <= 2 * longest:
        return [group]
    texts = (g.MapNode, g.CallNode)
    tokens = np.array(
        [_token(n.template if isinstance(n, texts) else type(n).__name__) for n in nodes]
    )
    hashes = tokens.copy()
    for distance in range(1, 12):
        hashes[:-distance] = (hashes[:-distance] * 1_000_003 + tokens[distance:]) % 2_147_483_647
    blocks, start = [], 0
    while start < len(nodes):
        stop = len(nodes)
        if stop - start > longest:
            stop = start + shortest + int(np.argmin(hashes[start + shortest : start + longest]))
        blocks.append(Group((), group.index))
        blocks[-1].nodes, start = nodes[start:stop], stop
    return blocks


@functools.lru_cache(maxsize=1024)
def _token(text: str) -> int:
    return zlib.crc32(text.encode())  # hash() differs between processes, and would spoil the cache


def _give_memory(groups: list[Group], results: list[GraphNode]) -> None:
    """A stored node needs memory if it is read from another kernel, or at another index."""
    exported = list(results)
    for group in groups:
        for node in group.nodes:
            if isinstance(node, g.PythonNode):
                exported += [g.as_window(source)[0] for source in node.inputs]
                continue
            for read, same_index in node.reads.items():
                read.in_memory |= read.group is not group or not same_index
            if isinstance(node, g.WriteNode):
                node.inputs[0].in_memory = True
            node.in_memory |= isinstance(node, (g.WriteNode, g.ReduceNode))
    for node in exported:
        node.in_memory = True
    for group in groups:
        for node in group.nodes:
            if isinstance(node, g.WriteNode):
                base = node.inputs[0]
                if isinstance(base, g.EmptyNode):
                    base.buffer = Buffer(base.shape, base.dtype)
                node.buffer = base.buffer
            elif node.in_memory and not isinstance(node, g.GuardNode):
                node.buffer = Buffer(node.shape, node.dtype)
            for result in node.results if isinstance(node, g.CallNode) else ():
                result.reuse_memory()
    for node in exported:
        node.buffer.exported = not isinstance(node, g.SourceNode)
