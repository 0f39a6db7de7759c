"""Operands on which a long sum has a tight limit, in place of a real call's.

The worst-case error of n terms is n times that of one, which on real data can hide a fault. Small
integers leave no room for error, and sparse operands keep n small.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from greenproof.capture import copies
from greenproof.capture.call import HOST, Call
from greenproof.limits.budgets import EXACT_INTEGERS
from greenproof.limits.formulas.sums import LONG_SUM
from greenproof.limits.registry import Sparsity, Trait, definition
from greenproof.limits.schema import tensors_in

_TERMS, _WHOLE_TERMS = 4, 32  # in the longest sum, with sparse operands
_MORE_IN_FLOAT32 = 64  # times as many terms, whose limit is still under 1% of one of them
_PARAMETERS = "weight", "bias", "running_mean", "running_var", "g", "per_sample_weights"


def _zeros(like: Tensor) -> tuple[Tensor, Tensor]:
    """In that layout, and their buffer. Values are drawn into it, so that no copy is needed."""
    zeros = copies.zeros_like(like, like.shape)
    return zeros, copies.storage_of(zeros)


def _set(view: Tensor, value: float) -> None:
    """It may be broadcast."""
    copies.filled(view, view.new_full(view.shape, value))


def _redrawn(call: Call, values: dict[int, Tensor]) -> Call:
    """A scalar that is scattered is every term or factor, and so must not round."""
    drawn = call.map(lambda t: values.get(id(t), t), HOST)
    return drawn.with_arguments(value=-1) if {"reduce", "value"} <= call.named.keys() else drawn


def _multiplies(call: Call) -> bool:
    is_told_to = call.named.get("reduce") in ("multiply", "prod")
    return is_told_to or definition(call.op).sparsity is Sparsity.FACTORS


def with_integers(call: Call, longest_sum: int, generator: torch.Generator) -> Call | None:
    def draw(like: Tensor) -> Tensor:
        values, buffer = _zeros(like)
        buffer.random_(-2, 3, generator=generator)
        return values

    is_linear = call.has(Trait.LINEAR) and not _multiplies(call)
    if not is_linear or longest_sum > EXACT_INTEGERS:  # whose sums would round
        return None
    return _redrawn(call, {id(t): draw(t) for t in call.tensors if t.is_floating_point()})


@dataclass
class _Sparse:
    """Draws operands in the layouts of a call's own, and gives them by the ids of those."""

    call: Call
    longest_sum: int
    generator: torch.Generator
    is_whole: bool  # the numbers are, and the sums are short enough to be exact in 16 bits

    @cached_property
    def floats(self) -> list[Tensor]:
        return [t for t in self.call.tensors if t.is_floating_point()]

    def _fill(self, buffer: Tensor, scale: float) -> Tensor:
        if buffer.element_size() == 1:  # float8 has no generator
            return buffer.copy_(self._fill(buffer.float(), scale))
        if self.is_whole:
            return buffer.random_(1, 3, generator=self.generator)
        return buffer.normal_(0, scale, generator=self.generator)

    def sparse(self, like: Tensor, terms: int | None = None, scale: float = 1) -> Tensor:
        (values, buffer), kept = _zeros(like), _WHOLE_TERMS if self.is_whole else _TERMS
        if (terms := self.longest_sum if terms is None else terms) <= kept:
            self._fill(buffer, scale)
        else:
            count = math.ceil(len(buffer) * kept / terms)
            places = torch.randint(len(buffer), (count,), generator=self.generator)
            buffer[places] = self._fill(buffer.new_empty(count), scale)
            # So few terms would seldom meet the end of a sum, which kernels most often lose.
            buffer[-1] = 2 * scale
        return values

    def dense(self, like: Tensor) -> Tensor:
        return self.sparse(like, 1)

    def of_attention(self) -> dict[int, Tensor]:
        """The last key counts in each head. In float16, neither it nor a mean is subnormal."""
        query, key, value = self.floats[:3]
        length, width = key.shape[-2:]
        drawn = self.sparse(query, width), self.dense(key), self.sparse(value, length, scale=256)
        _set(drawn[2][..., -1:, :], 256)
        if length > LONG_SUM / 2:  # its score is raised by 6
            _set(drawn[0][..., -1:], 2)
            _set(drawn[1][..., -1:, -1:], 3 / (self.call.named.get("scale") or width**-0.5))
        return dict(zip(map(id, self.floats), drawn, strict=False))

    def of_an_lstm(self) -> dict[int, Tensor]:
        """Bounds grow with each step back in time, so only the first two steps get a gradient."""
        named = self.call.named
        gradient = self.dense(named["grad_output"])
        gradient[slice(-2) if named["reverse"] else slice(2, None)] = 0
        ends = tensors_in([named["grad_hy"], named["grad_cy"]])
        return {id(t): _zeros(t)[0] for t in ends} | {id(named["grad_output"]): gradient}

    def among_zeros(self) -> dict[int, Tensor]:
        """They are large, or a mean would be subnormal in float16."""
        first, named = self.floats[0], self.call.named
        kept = {id(named.get(name)) for name in _PARAMETERS} - {id(first)}
        drawn = {id(t): self.sparse(t, scale=16) for t in self.floats if id(t) not in kept}
        for other in (drawn[key] for key in drawn if key != id(first)):
            copies.storage_of(other).neg_()  # or a difference would end in zero
        if definition(self.call.op).sparsity is Sparsity.BAGS:
            rows = named["indices"]
            drawn[id(first)][rows[rows != named["padding_idx"]][-1:], -1] = 16
        return drawn

    def among(self, neutral: float) -> dict[int, Tensor]:
        """As logits, or the probabilities that they stand for, they have a loss of about 8."""
        buffer = copies.storage_of(few := self.sparse(self.floats[0]))
        is_neutral = buffer == 0
        logits = buffer.sub_(8)
        (logits.exp_() if neutral == 1 else logits).masked_fill_(is_neutral, neutral)
        targets = tensors_in(self.call.named.get("target"))
        ones = {id(t): copies.laid_out(t.new_ones(t.shape), t) for t in targets}
        return ones | {id(self.floats[0]): few}

    def among_ones(self) -> dict[int, Tensor]:
        drawn = {id(t): self.sparse(t) for t in self.floats}
        for buffer in map(copies.storage_of, drawn.values()):
            buffer.masked_fill_(buffer == 0, 1)
        return drawn

    def of_the_first(self) -> dict[int, Tensor]:
        """No replay on integers has met every term, so a wide type gets as many as it can tell."""
        first = self.call.named.get("grad_output", self.floats[0])  # cuDNN's ops take it second
        is_long_and_wide = self.longest_sum > LONG_SUM and first.element_size() >= 4
        share = _MORE_IN_FLOAT32 if is_long_and_wide else 1
        return {id(first): self.sparse(first, self.longest_sum // share)}

    def of_few_labels(self) -> dict[int, Tensor]:
        """The others are ignored, so that the sum of their weights is short too."""
        x, labels, ignored = (self.call.named[name] for name in ("self", "target", "ignore_index"))
        counted = (labels.flatten() != ignored).nonzero().flatten()
        kept = counted[self.sparse(torch.empty(len(counted))) != 0]
        few = labels.new_full([labels.numel()], ignored).index_copy(0, kept, labels.flatten()[kept])
        copies.storage_of(values := self.dense(x)).abs_().neg_()  # so that none cancel
        return {id(x): values, id(labels): copies.laid_out(few.view(labels.shape), labels)}

    def of_a_product(self) -> dict[int, Tensor]:
        """Of its two factors one stays dense, or hardly any of its terms would be left."""
        call, floats = self.call, self.floats
        factors = [call.named.get(each) for each in ("weight", "mat2", "batch2", "vec", "tensor")]
        factors += [call.named.get("other"), *(floats[1:] if call.has(Trait.CONVOLUTION) else [])]
        factors += [call.args[0]] if call.name == "linear_backward" else []
        stay_dense = set(map(id, factors))
        return {id(t): self.dense(t) if id(t) in stay_dense else self.sparse(t) for t in floats}

    def operands(self) -> dict[int, Tensor]:
        call, known = self.call, definition(self.call.op)
        if call.has(Trait.ATTENTION) and "backward" not in call.name:
            return self.of_attention()
        if known.sparsity is Sparsity.STEPS and call.named["grad_output"] is not None:
            return self.of_an_lstm()
        if call.has(Trait.ZEROS_ADD_NOTHING):
            return self.among_zeros()
        if known.neutral:
            return self.among(known.neutral)
        if _multiplies(call):
            return self.among_ones()
        if known.sparsity is Sparsity.LABELS and call.named["target"].dtype == torch.int64:
            return self.of_few_labels()
        if not call.has(Trait.LINEAR):
            return self.of_the_first()
        if call.name == "mean":  # which of a few terms would be subnormal in float16
            scale = min(max(self.longest_sum, 1), 2**10)
            return {id(self.floats[0]): self.sparse(self.floats[0], scale=scale)}
        return self.of_a_product()


def with_sparse(
    call: Call, longest_sum: int, generator: torch.Generator, *, whole: bool = False
) -> Call:
    drawn = _redrawn(call, _Sparse(call, longest_sum, generator, whole).operands())
    has_a_maximum = definition(call.op).sparsity is Sparsity.ROWS
    return drawn.with_arguments(maxnorm=1) if has_a_maximum else drawn


def with_sparse_integers(call: Call, longest_sum: int, generator: torch.Generator) -> Call | None:
    is_short = any(t.is_floating_point() and t.element_size() == 2 for t in call.tensors)
    if is_short and call.has(Trait.LINEAR | Trait.LINEAR_IN_FIRST):
        return with_sparse(call, longest_sum, generator, whole=True)
    return None


def with_positive_integers(call: Call, _: int, generator: torch.Generator) -> Call | None:
    """On these a long sum stagnates, if it really is accumulated in 16 bits."""
    return with_sparse_integers(call, 1, generator)
