"""Factors that are not unique, complex ops and CTC: right results pass, and wrong ones fail."""

import pytest
import torch
from torch.nn import functional

from greenproof.capture.call import Call

aten = torch.ops.aten
FACTORS = {
    "linalg_qr": [0, 1],
    "linalg_lu": [0, 1, 2],
    "linalg_lu_factor_ex": [0],
    "_linalg_svd": [0, 1, 2],
}
FAULTS = [lambda y: 0 * y, lambda y: 1.001 * y, lambda y: y * torch.nan, lambda y: y.flip(-1)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("shape", [(60, 60), (2, 40, 9), (9, 40)])
@pytest.mark.parametrize("name", FACTORS)
def test_each_factor_is_judged_however_ill_conditioned(status, name, shape, dtype):
    matrix = torch.randn(shape, dtype=dtype)
    matrix[..., 1] = matrix[..., 0] * (1 + 1e-5 * torch.randn(shape[:-1]))
    call = Call(getattr(aten, name).default, (matrix,))
    outputs = call.run()
    assert status(call, *outputs) == "right"
    for position in FACTORS[name]:
        spoilt = (
            [*outputs[:position], f(outputs[position]), *outputs[position + 1 :]] for f in FAULTS
        )
        assert [status(call, *each) for each in spoilt] == ["wrong"] * len(FAULTS)


def test_signs_are_free(status):
    matrix, signs = torch.randn(12, 12), torch.tensor([1.0, -1]).repeat(6)
    q, r = (qr := Call(aten.linalg_qr.default, (matrix,))).run()
    values, vectors = (eigh := Call(aten._linalg_eigh.default, (matrix,))).run()
    assert status(qr, q * signs, r * signs[:, None]) == "right"
    assert status(eigh, values, vectors * signs) == "right"
    assert status(qr, q * signs, r) == "wrong" == status(eigh, values, vectors.roll(1, 1))


def test_q_must_span_the_matrix(status):
    call = Call(aten.linalg_qr.default, (torch.eye(4)[:, :2],))
    assert status(call, torch.eye(4)[:, 2:], torch.zeros(2, 2)) == "wrong"


def test_lu_may_pivot_on_any_largest_element_and_on_no_other(status):
    def found(first, pivot):
        matrix = torch.tensor([[first, 2.0], [1, 5]])
        (a, b), (c, d) = matrix if pivot == 1 else matrix.flip(0)
        packed = torch.tensor([[a, b], [c / a, d - c / a * b]])
        outputs = packed, torch.tensor([pivot, 2]).int(), torch.tensor(0).int()
        return status(Call(aten.linalg_lu_factor_ex.default, (matrix,)), *outputs)

    assert [found(1, 1), found(1, 2), found(0.5, 1)] == ["right", "right", "wrong"]


def ctc(x):
    labels = torch.tensor([[1, 2, 2], [3, 1, 0]])
    return functional.ctc_loss(x.log_softmax(-1), labels, [9, 7], [3, 2])


def spectral(x):
    z = torch.fft.fft(x[0])
    return ((z * z.conj() + 1j) @ z.mH).exp().sqrt().div(z[:, :2] + 3).angle()


@pytest.mark.parametrize(("function", "expected"), [(ctc, "_ctc_loss_backward"), (spectral, "div")])
def test_every_call_is_right_and_none_could_be_off_by_a_thousandth(
    calls_of, status, function, expected
):
    calls = calls_of(function, torch.randn(9, 2, 4) / 4)
    assert expected in {call.name for call, _ in calls}
    for call, (first, *others) in calls:
        assert status(call, first, *others) == "right", call
        if first.dtype in (torch.float32, torch.complex64) and first.any():
            assert status(call, first * 1.001, *others) == "wrong", call
