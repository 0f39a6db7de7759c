"""What each of c10d's ops sends to whom, and what it must then hold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from greenproof.limits.schema import Named, tensors_in

EVERYONE = -1
Tensors = Sequence[Tensor]


@dataclass
class Plan:
    """As one rank sees a collective. Ranks are numbered within their group."""

    name: str
    sent: dict[int, Tensors]  # by their destination, which may be EVERYONE
    received: dict[range, Tensors]  # by the ranks whose tensors make them
    size: int = 0  # a count of elements on which all ranks agree
    is_personal: bool = False  # each rank is sent tensors of its own


def _elements(tensors: Tensors) -> int:
    return sum(map(Tensor.numel, tensors))


def _pieces(whole: Tensors, ranks: int) -> list[Tensors]:
    return [*zip(*(x.reshape(ranks, x.numel() // ranks) for x in whole), strict=True)]


def _from_each(pieces: Sequence[Tensors]) -> dict[range, Tensors]:
    return {range(rank, rank + 1): each for rank, each in enumerate(pieces)}


def _by_rank(lists: Sequence[Tensors]) -> list[Tensors]:
    return [*zip(*lists, strict=True)]


def _all_reduce(tensors: Tensors, ranks: int) -> Plan:
    return Plan("all_reduce", {EVERYONE: tensors}, {range(ranks): tensors}, _elements(tensors))


def _all_gather(outputs: list[Tensors], inputs: Tensors) -> Plan:
    return Plan("all_gather", {EVERYONE: inputs}, _from_each(outputs), sum(map(_elements, outputs)))


def _reduce_scatter(outputs: Tensors, inputs: list[Tensors]) -> Plan:
    sent, size = dict(enumerate(inputs)), sum(map(_elements, inputs))
    return Plan("reduce_scatter", sent, {range(len(inputs)): outputs}, size, is_personal=True)


def _all_to_all(outputs: Tensors, inputs: Tensors) -> Plan:
    sent, received = dict(enumerate(_by_rank([inputs]))), _from_each(_by_rank([outputs]))
    return Plan("all_to_all", sent, received, is_personal=True)


def _split(x: Tensor, sizes: list[int], ranks: int) -> Tensors:
    return x.split_with_sizes(sizes) if sizes else x.tensor_split(ranks)


def _all_to_all_single(y: Tensor, x: Tensor, named: Named, ranks: int) -> Plan:
    splits = named["output_split_sizes"], named["input_split_sizes"]
    plan = _all_to_all(_split(y, splits[0], ranks), _split(x, splits[1], ranks))
    return plan if any(splits) else replace(plan, size=x.numel())


def _with_a_root(op: str, args: Sequence[Tensors], root: int, rank: int, ranks: int) -> Plan:
    first, second, is_root = *map(tensors_in, args[:2]), rank == root
    source = range(root, root + 1)
    if op == "broadcast_":
        sent, received = ({EVERYONE: first}, {}) if is_root else ({}, {source: first})
        return Plan("broadcast", {**sent}, {**received}, _elements(first))
    if op == "reduce_":
        results = {range(ranks): first} if is_root else {}
        return Plan("reduce", {EVERYONE: first}, {**results}, _elements(first))
    if op == "gather_":
        return Plan("gather", {EVERYONE: second}, _from_each(_by_rank([first])), _elements(second))
    pieces = dict(enumerate(_by_rank([second])))
    return Plan("scatter", pieces, {source: first}, _elements(first), is_personal=True)


_WITH_A_ROOT = "broadcast_", "gather_", "reduce_", "scatter_"
# Each takes the op's first two arguments, all its arguments, and the number of ranks.
_Planner = Callable[..., Plan]
_PLANNERS: dict[str, _Planner] = {
    "allreduce_": lambda x, _, __, n: _all_reduce(x, n),
    "allreduce_coalesced_": lambda x, _, __, n: _all_reduce(x, n),
    "allgather_": lambda y, x, *_: _all_gather(_by_rank(y), x),
    "allgather_coalesced_": lambda y, x, *_: _all_gather(y, x),
    "_allgather_base_": lambda y, x, _, n: _all_gather(_pieces([y], n), [x]),
    "allgather_into_tensor_coalesced_": lambda y, x, _, n: _all_gather(_pieces(y, n), x),
    "reduce_scatter_": lambda y, x, *_: _reduce_scatter(y, _by_rank(x)),
    "_reduce_scatter_base_": lambda y, x, _, n: _reduce_scatter([y], _pieces([x], n)),
    "reduce_scatter_tensor_coalesced_": lambda y, x, _, n: _reduce_scatter(y, _pieces(x, n)),
    "alltoall_": lambda y, x, *_: _all_to_all(y, x),
    "alltoall_base_": _all_to_all_single,
}
OPS = *_PLANNERS, *_WITH_A_ROOT


def of(op: str, named: Named, rank: int, ranks: int) -> Plan:
    """Its tensors may be copies, and so hold the values of this moment."""
    args = [*named.values()]
    if op in _WITH_A_ROOT:
        return _with_a_root(op, args, named["root_rank"], rank, ranks)
    return _PLANNERS[op](args[0], args[1], named, ranks)
