"""What an op does to memory beside its result, and the outputs that it saves for later."""

import pytest
import torch
from torch.nn import functional

from greenproof.capture.call import Call
from greenproof.capture.side_effects import IS_NO_VIEW
from greenproof.limits.schema import base_name
from greenproof.shadow import Shadow

aten = torch.ops.aten


@pytest.fixture
def finding(replaced):
    def finding(op, kernel, work):
        """Of the one op that is wrong with that kernel. Without it, none is."""
        torch.manual_seed(0)
        x = torch.randn(6, 6)
        with Shadow("cpu") as healthy:
            work(x.clone())
        healthy.check()
        with replaced(base_name(op), lambda _, *x, **k: kernel(*x, **k)), Shadow("cpu") as seen:
            work(x)
        [wrong] = seen.result.having("wrong")
        return wrong.worst.detail

    return finding


def zeroes_too_many(x):
    x.as_strided((x.numel() + 1,), (1,)).fill_(0)
    return x.fill_(0)


def overruns(op):
    def kernel(*tensors):
        op(*(x.as_strided((x.numel() + 8,), (1,)) for x in tensors))
        return tensors[0]

    return op, lambda *x: kernel(*x) if x[0].untyped_storage().nbytes() > 4 * 14 else op(*x)


def constant(x):
    torch.ones_like(x).aminmax()


def whole_tensor_first(x):
    x[0].clone().relu_(), x[0].relu_()


def adds_and_clears(x, y):
    x.add_(y), y.zero_()
    return x


EFFECTS = {
    "an input": (aten.relu.default, lambda x: x.clamp_(min=0).clone(), torch.relu, "changed its"),
    "a column": (aten.zero_.default, zeroes_too_many, lambda x: x[:, 0].zero_(), "wrote outside"),
    "a row": (aten.zero_.default, zeroes_too_many, lambda x: x[0].zero_(), "wrote outside"),
    "the next row": (aten.add_.Tensor, adds_and_clears, lambda x: x[0].add_(x[1]), "changed its"),
    "the next column": (
        aten.add_.Tensor,
        adds_and_clears,
        lambda x: x[:, 0].add_(x[:, 1]),
        "changed its",
    ),
    "a function that keeps large numbers": (
        *overruns(aten.relu_.default),
        whole_tensor_first,
        "wrote",
    ),
    "no copy": (aten.clone.default, torch.detach, torch.clone, "in memory that"),
    "a new wrapper": (aten.clone.default, torch.from_dlpack, torch.clone, "in memory that"),
    "one result for two": (aten.aminmax.default, lambda x: [x.min()] * 2, constant, "in memory"),
}


@pytest.mark.parametrize("case", EFFECTS)
def test_an_op_may_write_to_its_outputs_alone(finding, case):
    *fault, words = EFFECTS[case]
    assert words in finding(*fault)


def test_a_view_must_follow_its_base(recorder, replaced):
    call = Call(aten.select.int, (torch.ones(3, 4), 0, 1))
    assert not recorder.record(call)[1].side_effect
    with replaced("select", lambda _, *args: torch.select_copy(*args)):
        assert recorder.record(call)[1].side_effect == IS_NO_VIEW


def test_a_tracing_runtimes_tensors_are_not_asked_for_their_memory(shell):
    shell.write(
        "norm.py",
        """
        import torch
        print(torch.nn.BatchNorm1d(3, device="lazy")(torch.randn(4, 3).to("lazy")).cpu().shape)
        """,
    )
    done = shell("shadow", "--device", "lazy", "norm.py")
    assert (done.code, "torch.Size([4, 3])" in done.out) == (0, True), done.out


def test_healthy_writes_to_views_and_healthy_aliases_pass():
    x, z = torch.randn(6, 6), torch.ones(6, 6, dtype=torch.cfloat)
    with Shadow("cpu", every_call=True) as seen:
        torch.mul(x[0], 2, out=x[1, :0])
        torch.mul(x[:, :2], 2, out=x.detach()[:, :2])
        z.conj()[:, 0].mul_(2)
        x[:, 1].normal_()
        torch._foreach_add_([*x], 1)
        x[None] @ x, x.unsafe_chunk(2), functional.dropout(x, training=False)
    seen.check()


def bags(x):
    indices = torch.tensor([1, 2, 2, 3, 5])
    functional.embedding_bag(indices, x.requires_grad_(), torch.tensor([0, 3, 3]), mode="max")


def least_squares(x):
    torch.linalg.lstsq(x[:, :3], x[:, 3:], driver="gelsd")


SAVED = {
    aten._embedding_bag.default: (bags, [3]),
    aten._linalg_solve_ex.default: (lambda x: torch.linalg.solve(x, x[0]), [1, 2]),
    aten._linalg_det.default: (torch.det, [1, 2]),
    aten._linalg_slogdet.default: (lambda x: x.T.slogdet(), [2, 3]),
    aten.linalg_lstsq.default: (least_squares, [1, 2, 3]),
}


@pytest.mark.parametrize(("op", "output"), [(op, n) for op in SAVED for n in SAVED[op][1]], ids=str)
def test_an_output_that_a_backward_pass_or_the_program_trusts_is_judged(finding, op, output):
    def kernel(*args, **kwargs):
        results = op(*args, **kwargs)
        y = results[output]
        y.mul_(1.01) if y.is_floating_point() else y.fill_(6 if y.dtype == torch.int32 else 1)
        return results

    assert ": output " in finding(op, kernel, SAVED[op][0])
