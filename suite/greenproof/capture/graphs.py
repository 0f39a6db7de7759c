"""A graph of torch.compile's, or a part of one, as a `Function`."""

from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter, getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from greenproof.capture import function
from greenproof.capture.call import Call
from greenproof.limits import registry
from greenproof.limits.registry import NoLimit, Trait

_META = torch.device("meta")


def copy_of(module: GraphModule) -> GraphModule:
    """With the same constants. A compiler changes the graph that it is given."""
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return GraphModule(module, graph)


def placeholders(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if node.op == "placeholder"]


def _is_private(node: Any) -> bool:
    """As attention's log-sum-exp is, whose form is the backend's own. Its op is judged itself."""
    if node.target is getitem:
        source = node.args[0].target
        is_an_op = isinstance(source, torch._ops.OpOverload)
        return bool(node.args[1] and is_an_op and registry.has(source, Trait.ATTENTION))
    return getattr(node.target, "is_view", False) and _is_private(node.args[0])


def results(
    module: GraphModule, values: Sequence[object], count: int | None = None
) -> list[tuple[Node, Any]]:
    """The tensors among its first `count` outputs, each with what a run gave in its place."""
    pairs = [*zip([*module.graph.nodes][-1].args[0], values, strict=True)][:count]
    tensors = (p for p in pairs if isinstance(p[0], Node) and torch.is_tensor(p[0].meta.get("val")))
    return [(node, value) for node, value in tensors if not _is_private(node)]


def upstream(wanted: Collection[Node], known: Collection[Node]) -> set[Node]:
    """The nodes that must be computed for those `wanted`, and the `known` ones that they read."""
    found, waiting = set(wanted), [node for node in wanted if node not in known]
    while waiting:
        new = set(waiting.pop().all_input_nodes) - found
        found |= new
        waiting += (node for node in new if node not in known)
    return found


def _run(node: Node, values: Mapping[Node, Any]) -> Any:
    target: Any = node.target
    if isinstance(target, torch._ops.HigherOrderOperator):
        raise NoLimit(f"{target.name()} runs a graph of its own, which has no formula")
    args: Any = map_arg(node.args, values.__getitem__)
    kwargs: Any = map_arg(node.kwargs, values.__getitem__)
    if target is torch.ops.aten.view.default:  # a meta kernel may give other strides
        target = torch.ops.aten.reshape.default
    if target is torch.ops.prims.convert_element_type.default:
        return args[0].to(args[1], copy=True)
    # On a real device, a draw would use up the program's random numbers.
    args = [_META if isinstance(each, torch.device) else each for each in args]
    declared = target._schema.arguments if isinstance(target, torch._ops.OpOverload) else ()
    if "device" in kwargs or any(each.name == "device" and each.kwarg_only for each in declared):
        kwargs = {**kwargs, "device": _META}
    return target(*args, **kwargs)


def as_call(
    module: GraphModule,
    known: Mapping[Node, Any],
    wanted: Sequence[Node],
    name: str,
    nodes: Collection[Node] | None = None,
) -> Call:
    """Of the function that runs these `nodes`, or all. It is traced with no values."""
    chosen = [n for n in module.graph.nodes if n.op != "output" and (nodes is None or n in nodes)]
    given = {node: known[node] for node in chosen if node in known}
    given |= {n: attrgetter(str(n.target))(module) for n in chosen if n.op == "get_attr"}
    tensors = {node: value for node, value in given.items() if isinstance(value, Tensor)}

    def run(*inputs: Tensor) -> list[Tensor]:
        values = given | dict(zip(tensors, inputs, strict=True))
        for node in (node for node in chosen if node not in given):
            values[node] = _run(node, values)
        return [values[node] for node in wanted]

    forms = ((x.shape, x.stride(), x.dtype) for x in tensors.values())
    inputs = [torch.empty_strided(*form, dtype=dtype, device=_META) for *form, dtype in forms]
    traced = function.trace(run, inputs, name)
    traced.labels = [node.name for node in wanted]
    return Call(traced, tuple(tensors.values()))
