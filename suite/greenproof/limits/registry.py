"""All that is known of each op: its formula, its traits and its independent axes."""

import enum
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from greenproof.limits import schema
from greenproof.limits.axes import Axes
from greenproof.limits.schema import Named, Outputs

Decorated = TypeVar("Decorated", bound=Callable[..., Any])
Rule = Callable[[Any, Named], Any]  # from the op and its arguments to its outputs, as balls
Tie = tuple[int, Tensor, Tensor]  # an output's position, its right value, and where any will do
Ties = Callable[[Any, Named, list[Tensor], list[Tensor]], Iterator[Tie]]  # the right, the actual


class NoLimit(Exception):
    """A call cannot be judged. The message says why."""


class UnknownOp(NoLimit):
    """Nothing is known of the op, not even which arguments it may change."""


class BrokenFormula(NoLimit):
    """A user's formula has a mistake."""


class ImpossibleDraw(Exception):
    """The message says what a random op drew."""


class Distribution(NamedTuple):
    """Of a random op, with one element in each tensor for each draw that is tested."""

    draws: Tensor
    cumulative: Callable[[Tensor], Tensor]
    lowest: Tensor
    highest: Tensor
    error: float = 0.0  # of `cumulative`, from the rounding of its parameters
    rates: tuple[float, float] | None = None  # of ones among Bernoulli draws, and their chance


class Trait(enum.Flag):
    NONE = 0
    # The host's kernel gives the right answer, in the op's own type:
    MOVES = enum.auto()  # it only copies, converts, places or fills in values
    MAY_ACCUMULATE = enum.auto()  # it moves, unless its arguments tell it to sum or reduce
    SELECTS = enum.auto()  # it chooses among its operands, or otherwise rounds nothing
    # What it reads and writes, beyond what its schema says:
    BOOKKEEPING = enum.auto()  # it touches sizes, streams or private state, and gives no values
    ALLOCATES = enum.auto()  # its result is uninitialised, so only the shape and type are judged
    OVERWRITES = enum.auto()  # in place, it does not read its target
    UPDATES_STATISTICS = enum.auto()  # `running_mean` and `running_var`
    READS_STORAGE = enum.auto()  # outside its operand, where a recording has no values
    TRUSTS_POSITIONS = enum.auto()  # its kernels would reach outside a shortened operand
    # These may sum in 16 bits, and so are replayed on operands that keep their sums short:
    LINEAR = enum.auto()  # in each float operand, so that any values will do
    LINEAR_IN_FIRST = enum.auto()  # the others belong together, and keep their real values
    ZEROS_ADD_NOTHING = enum.auto()  # or next to nothing, so it is replayed on sparse operands too
    # Which of torch's TF32 switches its products follow:
    MATMUL = enum.auto()
    CONVOLUTION = enum.auto()  # which may also use Winograd's or Fourier's transform
    RNN = enum.auto()
    HOLDS_PRODUCTS = enum.auto()  # its kernel calls them as ops, so that autocast reaches them
    ATTENTION = enum.auto()  # a fused kernel, whose products do not go through BLAS
    MULTIPLIES_OUT = enum.auto()  # as norms take (x − μ)·r as x·r − μ·r, which is never exact
    ROUNDS_ONCE = enum.auto()  # it works in float32, whatever the type of its result
    COMPLEX = enum.auto()  # its formula holds for complex operands too
    REORDERS = enum.auto()  # its factors may come in another order than in its formula
    JUMPS = enum.auto()  # it is no continuous function of its operands
    NOT_UNIQUE = enum.auto()  # its factors may have other signs or pivots on another device
    USERS_OWN = enum.auto()  # a user gave its formula, and it may do more than that says
    CARRIES_NAN = enum.auto()  # loss scaling relies on it, so no shortcut may lose one
    CARRIES_MASKS = enum.auto()  # a mask's −∞ is meant to pass through it


class Sparsity(enum.Enum):
    """How a replay keeps an op's sums short, where zeros among its operands are not enough."""

    BAGS = enum.auto()  # which end in the row that the last index picks
    FACTORS = enum.auto()  # most are 1
    LABELS = enum.auto()  # most are ignored
    ROWS = enum.auto()  # whose small norms must still pass the maximum
    STEPS = enum.auto()  # few get a gradient


@dataclass(slots=True)
class Definition:
    traits: Trait = Trait.NONE
    rule: Rule | None = None
    complex_rule: Rule | None = None
    is_in_place: bool = False  # the rule is for the form that writes to its arguments
    axes: Axes | None = None  # along which a large call is split; a pointwise op needs none
    ties: Ties | None = None  # where an exact op may rightly differ from the host's
    distribution: Callable[[Any, Named, Outputs], Distribution | None] | None = None
    neutral: float | None = None  # an input that adds nothing to its sums, with a target of 1
    sparsity: Sparsity | None = None


_DEFINITIONS: dict[str, Definition] = defaultdict(Definition)  # by base name


@cache
def definition(op: Any) -> Definition:
    return getattr(op, "definition", None) or _DEFINITIONS[schema.base_name(op)]


def has(op: Any, trait: Trait) -> bool:
    """With several traits joined by `|`, whether it has any of them."""
    return bool(definition(op).traits._value_ & trait._value_)  # the operator is slow


def rule_of(op: Any) -> Rule | None:
    known = definition(op)
    fits = known.is_in_place == schema.is_in_place(op) and not schema.is_foreach(op)
    return known.rule if fits else None


def has_formula(op: Any) -> bool:
    """Of its own, and not only a decomposition of torch's."""
    return bool(rule_of(op) or rule_of(schema.functional(op)))


def define(names: str, traits: Trait = Trait.NONE, **facts: Any) -> None:
    """Adds traits, or other fields of `Definition`, to the ops with these names."""
    for name in (each.removeprefix("aten::") for each in names.split()):
        known = _DEFINITIONS[name if "::" in name else schema.plain_name(name)]
        known.traits |= traits
        if "rule" in facts:
            known.is_in_place = name.endswith("_")
        for field, value in facts.items():
            setattr(known, field, value)


def primitive(
    names: str, traits: Trait = Trait.NONE, **facts: Any
) -> Callable[[Decorated], Decorated]:
    """Registers rule(op, named arguments) for all overloads of these ops."""

    def register(rule: Decorated) -> Decorated:
        define(names, traits, rule=rule, **facts)
        return rule

    return register


def formula(
    names: str, traits: Trait = Trait.NONE, **facts: Any
) -> Callable[[Decorated], Decorated]:
    """Registers the mathematics of these ops: a function of their arguments, in other ops."""

    def register(function: Decorated) -> Decorated:
        def rule(op: Any, named: Named) -> Any:
            args, kwargs = schema.unbind(op, named)
            return function(*args, **kwargs)

        define(names, traits, rule=rule, **facts)
        return function

    return register


@cache
def writable_names(op: Any) -> list[str]:
    """Of the arguments that it may change, in the schema's order."""
    hidden = ["running_mean", "running_var"] if has(op, Trait.UPDATES_STATISTICS) else []
    return [name for name in schema.bind(op, (), {}) if name in hidden + schema.written_names(op)]


_CUSTOM_PRODUCTS = {"convolution": "conv", "rnn": "rnn"}
_PRODUCTS = {Trait.MATMUL: "matmul", Trait.CONVOLUTION: "conv", Trait.RNN: "rnn"}


@cache
def kinds_of_product(op: Any) -> list[str]:
    """As torch's TF32 switches name them. Any custom op may hold a product."""
    kinds = [kind for trait, kind in _PRODUCTS.items() if has(op, trait)]
    if kinds or op.namespace == "aten":
        return kinds
    return [next((k for word, k in _CUSTOM_PRODUCTS.items() if word in op._schema.name), "matmul")]


def moves(op: Any, named: Named) -> bool:
    """Whether the call only copies, converts, places or fills in values."""
    if has(op, Trait.MAY_ACCUMULATE):
        return not (named.get("accumulate") or "reduce" in named)
    return has(op, Trait.MOVES) or schema.has_tag(op, "view_copy")  # as tracing runtimes take views
