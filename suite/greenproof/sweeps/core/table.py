"""Every op that the workload dispatches. Each has a row here."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from greenproof.sweeps.core import operands as of
from greenproof.sweeps.core import sizes
from greenproof.sweeps.core.operands import Build
from greenproof.sweeps.draws import Draw

aten = torch.ops.aten
F32 = torch.float32
# As float32 holds it, so that a tie is one in whichever type the comparison is made.
_FLOOR = float(torch.tensor(1e-8))
ON_DEVICE = {"dtype": F32, "device": None}


@dataclass(frozen=True, eq=False)
class Row:
    """`traits` is a set of words:

    inplace, out: also sweep the op's in-place or `out=` form. The first two builds must suit it.
    sums: also sweep sizes with exact and with sparse operands, where the limit is tight.
    carries-nan: the failure flags and the NaN guard rely on it to pass NaN and infinity on.
    half, float64: the workload also uses it in these types.
    structured: its operands are not arbitrary, so they are neither broadcast nor made non-finite.
    racy: its library keeps workspaces, so even the quick profile looks for rare faults.
    vast: sweep it past 2²⁴ elements.
    optional: a backend does without it where it is missing.
    host: the workload uses it only on the CPU.
    whole-linear: only a device that has its own kernel for a linear layer uses it, as MPS does.
    """

    op: Any
    builds: tuple[Build, ...]
    traits: frozenset[str]
    sizes: sizes.Sizes
    long_list: Build | None  # for an op that takes a list of tensors

    @property
    def name(self) -> str:
        return str(self.op).removeprefix("aten.").removesuffix(".default")

    @property
    def is_needed(self) -> bool:
        """By every device."""
        return not self.traits & {"optional", "host", "whole-linear"}

    @property
    def other_types(self) -> list[str]:
        """Beside float32."""
        return ["float16", "bfloat16"] * ("half" in self.traits) + [*self.traits & {"float64"}]

    @property
    def inplace_op(self) -> Any:
        return getattr(getattr(aten, f"{self.op.overloadpacket.__name__}_"), self.op._overloadname)

    @property
    def ops(self) -> list[Any]:
        return [self.op, self.inplace_op] if "inplace" in self.traits else [self.op]


def row(
    op: Any,
    traits: str,
    *builds: Build,
    family: sizes.Sizes = sizes.ARRAYS,
    long_list: Build | None = None,
) -> Row:
    return Row(op, builds, frozenset(traits.split()), family, long_list)


# Copies and views come first: every other row relies on them, so they explain the most.
MOVEMENT = (
    row(
        aten.clone.default,
        "carries-nan vast half",
        of.one,
        lambda d: (d.integers(2**62, *d.shape),),
    ),
    row(aten.copy_.default, "carries-nan", of.two, of.with_row),
    row(
        aten._to_copy.default,
        "carries-nan",
        lambda d: (d.any_float(), {"dtype": F32}),
        lambda d: (d.flags(), {"dtype": F32}),
    ),
    row(aten._local_scalar_dense.default, "carries-nan", lambda d: (d.values(1),)),
    row(aten.view.default, "", lambda d: (d.dense(d.values()), [d.columns, -1])),
    row(aten.t.default, "", lambda d: (d.matrix(),)),
    row(aten.permute.default, "", lambda d: (d.values(), [*range(1, len(d.shape)), 0])),
    row(aten.expand.default, "", lambda d: (d.values(d.rows, 1), [2, d.rows, d.columns])),
    row(aten.slice.Tensor, "", lambda d: (d.values(), 0, d.shape[0] // 3, d.shape[0])),
    row(aten.select.int, "", lambda d: (d.values(), 0, d.shape[0] - 1)),
    row(aten.diagonal.default, "", lambda d: (d.matrix(),)),
    row(aten.unsqueeze.default, "", lambda d: (d.values(), 1)),
    row(aten.squeeze.dim, "", lambda d: (d.values(1, *d.shape), 0)),
    row(aten.detach.default, "", of.one),
    row(aten.fill_.Scalar, "", lambda d: (d.values(), d.number())),
    row(aten.zero_.default, "", of.one),
    row(aten.zeros.default, "", lambda d: (d.shape, ON_DEVICE)),
    row(aten.zeros_like.default, "", of.one),
    row(aten.ones_like.default, "", of.one),
    row(aten.new_zeros.default, "", lambda d: (d.values(1), d.shape)),
    row(aten.new_ones.default, "", lambda d: (d.values(1), d.shape)),
    row(aten.new_full.default, "", lambda d: (d.values(1), d.shape, 0.1)),
    row(aten.scalar_tensor.default, "", lambda d: (float(d.values(1)), ON_DEVICE)),
    row(aten.eye.default, "", lambda d: (d.shape[-2], ON_DEVICE), family=sizes.SYSTEMS),
    row(aten.empty_like.default, "", of.one),
    row(aten.new_empty_strided.default, "", lambda d: (d.values(1), [d.rows, 2], [2, 1])),
    row(
        aten.cat.default,
        "carries-nan",
        lambda d: (of.two(d), 0),
        lambda d: (of.with_column(d), -1),
        long_list=of.many,
    ),
    row(
        aten.stack.default,
        "carries-nan",
        lambda d: (of.two(d),),
        lambda d: ([d.flags(), d.flags()],),
        long_list=of.many,
    ),
    row(aten.tril.default, "", of.one),
    row(
        aten.index_select.default,
        "carries-nan vast",
        lambda d: (d.values(), 0, d.indices(d.shape[0], d.shape[0] // 2 + 2)),
        lambda d: (d.integers(2**62, d.rows), 0, d.indices(d.rows, 67)),
    ),
    row(
        aten.slice_backward.default,
        "",
        lambda d: (d.matrix(), [d.rows + 2, d.columns], 0, 1, -1, 1),
    ),
    row(
        aten.where.self,
        "carries-nan",
        lambda d: (d.flags(), *of.two(d)),
        lambda d: (d.flags(1)[0], *of.two(d)),
        lambda d: (d.flags(), d.values(), d.scalar(0)),
    ),
)

_ARITHMETIC = "inplace out carries-nan"
ELEMENTWISE = (
    row(
        aten.add.Tensor,
        f"{_ARITHMETIC} vast float64",
        of.two,
        lambda d: (d.values(), d.number()),
        *(of.with_row, of.with_host_scalar),
    ),
    row(aten.add.Scalar, "carries-nan", lambda d: (d.values(), 1)),
    row(
        aten.sub.Tensor,
        f"{_ARITHMETIC} float64",
        of.two,
        of.with_row,
        lambda d: (d.values(*d.shape[:-1], 1), d.values(d.columns)),
        of.with_host_scalar,
    ),
    row(aten.rsub.Scalar, "carries-nan", lambda d: (d.values(), 1)),
    row(
        aten.mul.Tensor,
        f"{_ARITHMETIC} float64",
        *(of.two, of.square, of.with_column),
        lambda d: (d.values(), d.scalar(0.3)),
        lambda d: (d.values(), d.number()),
        lambda d: (d.values(3, 1, *d.shape), d.values(3, 2, *[1] * len(d.shape))),
        lambda d: (d.values(), d.flags()),
        lambda d: (d.flags(), d.flags()),
        of.with_host_scalar,
    ),
    row(
        aten.div.Tensor,
        _ARITHMETIC,
        lambda d: (d.values(), d.nonzero()),
        lambda d: (d.values(), d.number()),
        of.with_host_scalar,
    ),
    row(aten.reciprocal.default, "out", lambda d: (d.nonzero(),)),
    row(aten.neg.default, "inplace out carries-nan", of.one),
    row(aten.abs.default, "inplace out carries-nan", of.one),
    row(aten.sgn.default, "out", of.one),
    row(
        aten.clamp.default,
        "inplace",
        lambda d: (d.values(), 1e-8),
        lambda d: (d.values(), None, 1.0),
    ),
    row(aten.eq.Tensor, "carries-nan", of.half_equal, of.square),
    row(aten.eq.Scalar, "", lambda d: (d.integers(3, *d.shape).int(), 0)),
    row(
        aten.ne.Scalar, "carries-nan", lambda d: (d.values(), torch.inf), lambda d: (d.values(), 1)
    ),
    row(
        aten.lt.Scalar, "carries-nan", lambda d: (d.values(), 0), lambda d: (d.values(), torch.inf)
    ),
    row(aten.ge.Scalar, "", lambda d: (d.values(), _FLOOR)),
    row(aten.bitwise_and.Tensor, "", lambda d: (d.flags(), d.flags())),
    row(aten.sqrt.default, "inplace out", of.positive),
    row(aten.exp.default, _ARITHMETIC, lambda d: (d.any_float().clamp(max=88),)),
    row(aten.exp2.default, "inplace out host", lambda d: (d.any_float().clamp(max=127),)),
    row(aten.log.default, "inplace out", of.positive, lambda d: (1 + d.values().abs(),)),
    row(aten.log1p.default, "inplace out", of.positive),
    row(aten.cos.default, "inplace out", of.angle),
    row(aten.sin.default, "inplace out", of.angle),
    row(aten.sigmoid.default, "inplace out", of.one),
    row(aten.sigmoid_backward.default, "", lambda d: (d.values(), d.values().sigmoid())),
    row(aten.silu.default, "half", of.one),
    row(aten.silu_backward.default, "half", lambda d: (d.plain(), d.values())),
    row(
        aten.lerp.Scalar,
        "inplace out",
        lambda d: (*of.two(d), 0.1),
        lambda d: (*of.two(d), abs(d.number())),
    ),
    row(
        aten.addcmul.default,
        "inplace out",
        lambda d: (d.values(), *of.square(d), {"value": 1e-3}),
        lambda d: (0 * d.plain(), *of.two(d), {"value": d.number()}),
        lambda d: (d.values(), d.scalar(0.3), d.values(), {"value": 1e-3}),
    ),
    row(
        aten.addcdiv.default,
        "inplace out",
        lambda d: (*of.two(d), d.nonzero(), {"value": -0.01}),
        lambda d: (0 * d.plain(), d.values(), d.nonzero(), {"value": d.number()}),
    ),
)

REDUCTIONS = (
    row(aten.sum.default, "sums carries-nan vast float64", lambda d: (d.values(),)),
    row(
        aten.sum.dim_IntList,
        "sums carries-nan half",
        lambda d: (d.values(), [0]),
        lambda d: (d.values(), [-1]),
        lambda d: (d.values(2, *d.shape), [0, -1], True),
        lambda d: (d.values(2, *d.shape), [1]),
    ),
    row(aten.mean.default, "sums carries-nan", lambda d: (d.values(),)),
    row(
        aten.prod.dim_int,
        "",
        lambda d: (1 - 2 * d.flags().float(), 0),
        lambda d: (d.plain(3, d.rows, d.columns), 0),
    ),
    row(aten.max.default, "", of.one, lambda d: (-d.values().abs() - 1,)),
    row(aten.all.default, "", of.one_false, lambda d: (torch.ones(d.shape, dtype=torch.bool),)),
    row(
        aten.linalg_vector_norm.default,
        "sums carries-nan",
        lambda d: (d.values(),),
        lambda d: (d.values(), 2, [0]),
    ),
    row(
        aten._softmax.default,
        "",
        lambda d: (d.values(), -1, False),
        lambda d: (d.values(), 0, False),
    ),
    row(aten._log_softmax.default, "", lambda d: (d.values(), -1, False)),
    # These take the forward op's own result, which is contiguous; older kernels rely on that.
    row(
        aten._softmax_backward_data.default,
        "",
        lambda d: (d.values(), d.dense(d.plain().softmax(-1)), -1, F32),
    ),
    row(
        aten._log_softmax_backward_data.default,
        "",
        lambda d: (d.plain(), d.dense(d.values().log_softmax(-1)), -1, F32),
    ),
    row(aten.mse_loss.default, "sums carries-nan", of.two),
    row(aten.mse_loss_backward.default, "", lambda d: (d.scalar(0.7), *of.two(d), 1)),
    row(aten.nll_loss_forward.default, "sums", of.nll),
    row(
        aten.nll_loss_backward.default, "", lambda d: (d.scalar(0.7), *of.nll(d), d.scalar(d.rows))
    ),
    row(aten.native_layer_norm.default, "", of.layer_norm),
    row(aten.native_layer_norm_backward.default, "sums", of.layer_norm_backward),
)

LINEAR_ALGEBRA = (
    row(
        aten.mm.default,
        "out sums carries-nan half racy",
        of.factors,
        of.gram,
        family=sizes.PRODUCTS,
    ),
    row(
        aten.addmm.default,
        "out sums carries-nan half racy",
        lambda d: (d.values(d.columns), *of.factors(d)),
        family=sizes.PRODUCTS,
    ),
    row(
        aten.bmm.default,
        "sums carries-nan",
        of.stacked_factors,
        of.many_factors,
        family=sizes.PRODUCTS,
    ),
    row(aten.linear.default, "whole-linear sums half", of.linear, family=sizes.PRODUCTS),
    row(
        aten.linear_backward.default, "whole-linear sums", of.linear_backward, family=sizes.PRODUCTS
    ),
    row(
        aten.linalg_cholesky_ex.default,
        "structured sums optional racy",
        lambda d: (d.positive_definite(),),
        lambda d: (d.positive_definite(), {"upper": True}),
        family=sizes.SYSTEMS,
    ),
    row(
        aten.linalg_solve_triangular.default,
        "structured sums optional racy",
        lambda d: (d.lower_factor(), d.right_hand_sides(), {"upper": False}),
        lambda d: (d.lower_factor().mT.contiguous(), d.right_hand_sides(), {"upper": True}),
        family=sizes.SYSTEMS,
    ),
    row(
        aten.cholesky_solve.default,
        "structured sums optional",
        lambda d: (d.right_hand_sides(), d.lower_factor()),
        family=sizes.SYSTEMS,
    ),
    row(
        aten.linalg_lstsq.default,
        "structured host",
        lambda d: (d.plain(*d.shape[:2]), d.values(d.shape[0], d.shape[2]), {"driver": "gels"}),
        family=sizes.LEAST_SQUARES,
    ),
)

OPTIMIZER = (
    row(aten._foreach_add_.Scalar, "", lambda d: (of.tensor_list(d), 1e-8)),
    row(
        aten._foreach_mul_.Scalar,
        "",
        lambda d: (of.tensor_list(d), 0.999),
        lambda d: (of.tensor_list(d), d.number()),
        long_list=lambda d: (*of.many(d), 0.3),
    ),
    row(aten._foreach_mul_.Tensor, "", lambda d: (of.tensor_list(d), d.scalar(0.3))),
    row(aten._foreach_div_.ScalarList, "", lambda d: (of.tensor_list(d), [0.3, 0.03])),
    row(aten._foreach_sqrt.default, "", lambda d: ([each.abs() for each in of.tensor_list(d)],)),
    row(aten._foreach_lerp_.Scalar, "", lambda d: (of.tensor_list(d), of.tensor_list(d), 0.1)),
    row(
        aten._foreach_addcmul_.Scalar,
        "",
        lambda d: (of.tensor_list(d), of.tensor_list(d), of.tensor_list(d), 1e-3),
    ),
    row(
        aten._foreach_addcdiv_.ScalarList,
        "",
        lambda d: (of.tensor_list(d), of.tensor_list(d), of.nonzero_list(d), [-0.01, -0.001]),
        lambda d: (
            of.zero_list(d),
            of.tensor_list(d),
            of.nonzero_list(d),
            [d.number(), d.number()],
        ),
    ),
    row(
        aten._foreach_norm.Scalar,
        "sums carries-nan",
        lambda d: (of.tensor_list(d), 2.0),
        long_list=of.many,
    ),
    row(aten._fused_adamw_.default, "optional", of.adamw(1), of.adamw(7), of.adamw(5000)),
)

ROWS = (*MOVEMENT, *ELEMENTWISE, *REDUCTIONS, *LINEAR_ALGEBRA, *OPTIMIZER)

# A subnormal operand meets an ordinary one, so that flushing either it or the result shows.
SUBNORMAL_ROWS = (
    row(aten.add.Tensor, "", of.two),
    row(aten.mul.Tensor, "", lambda d: (d.values(), 1024)),
    row(
        aten.mm.default,
        "",
        lambda d: (d.values(*d.shape[:2]), 1024 * d.plain(*d.shape[1:])),
        family=sizes.PRODUCTS,
    ),
)


def cast_row(dtype: torch.dtype) -> Row:
    """Casts between float32 and another type, within that type's range."""
    largest = min(torch.finfo(dtype).max, 1e38)

    def narrow(d: Draw) -> Tensor:
        return d.values().clamp(-largest, largest)

    return row(
        aten._to_copy.default,
        "",
        lambda d: (narrow(d), {"dtype": dtype}),
        lambda d: (narrow(d).to(dtype), {"dtype": F32}),
    )
