"""A reproducer is small, keeps the layout that the fault needs, and says where it is wrong."""

import pytest
import torch

from greenfit.devices import vendor_of
from greenproof.capture.call import HOST, Call
from greenproof.capture.recorder import Recorder
from greenproof.diagnose import locations, shrinking
from greenproof.judge import CORE

aten = torch.ops.aten


def smallest(call, is_faulty):
    class Faulty(Recorder):
        def replay(self, call):
            recording = super().replay(call)
            recording.outputs[0] += is_faulty(*call.tensors)
            return recording

    found = shrinking.smallest(call, Faulty(HOST, vendor_of(HOST)), CORE)
    return found and [list(t.shape) for t in found.recording.call.tensors]


def test_the_smallest_failing_sizes_are_found():
    def ragged(x):
        return x.shape[-1] > 64 and x.shape[-1] % 64 > 0

    x, square = torch.randn(65, 257), torch.randn(40, 40)
    assert smallest(Call(aten.silu.default, (x,)), ragged) == [[1, 65]]
    assert smallest(Call(aten.silu.default, (x,)), lambda x: len(x) >= 21) == [[21, 1]]
    assert smallest(Call(aten.exp.default, (x.T,)), lambda x: not x.is_contiguous()) == [[2, 2]]
    assert smallest(Call(aten.exp.default, (x,)), lambda y: x[37, 99] in y) == [[1, 1]]
    product = Call(aten.mm.default, (square, square + 1))
    assert smallest(product, lambda a, b: len(b) > 8) == [[1, 9], [9, 1]]
    assert smallest(product, lambda a, b: a.shape == (40, 40) == b.shape) is None


def test_an_out_tensor_shrinks_with_its_input():
    call = Call(aten.silu.out, (torch.randn(9, 257),), {"out": torch.empty(9, 257)})
    assert smallest(call, lambda x, out: x.shape[-1] > 64) == [[1, 65], [1, 65]]


@pytest.mark.parametrize(
    ("index", "words"),
    [
        ((..., -1), "the last column (12 of 120 elements)"),
        ((..., 0, slice(None)), "the first row (20 of 120 elements)"),
        ((1, ..., slice(3, 6)), "the last index of axis 0 and columns 3 to 5 (18 of 120 elements)"),
        ((..., slice(1, None, 4)), "one column in 4 from 1 (36 of 120 elements)"),
        (..., "every element"),
    ],
)
def test_where_the_wrong_elements_lie(index, words):
    wrong = torch.zeros(2, 6, 10, dtype=torch.bool)
    wrong[index] = True
    assert locations.describe(wrong) == words


@pytest.mark.slow
def test_every_kind_of_wrong_result_has_a_script(shell):
    faults = """
    from greenproof.emulator import interceptors

    def svd(op, *args, **options):
        left, *others = op(*args, **options)
        return 0 * left, *others

    interceptors.update(
        log2=lambda op, x: op(x).to(x.dtype),
        cos=lambda op, x: (op(x), x.add_(1))[0],
        sigmoid_=lambda op, x: op(x).mul_(1.01),
        mm=lambda op, a, b: op(a.conj() if a.is_conj() else a, b),
        _linalg_svd=svd,
    )
    """
    program = """
    import torch
    x, z = torch.randn(8, 8).to("sim"), torch.randn(8, 8, dtype=torch.cfloat).to("sim")
    x.abs().long().log2(), x.clone().cos(), x.clone().unsafe_chunk(4, 1)[1].sigmoid_()
    z.mH @ z, torch.linalg.svd(x)
    """
    shell.write("faults.py", faults)
    done = shell(
        "shadow", "--device", "sim-cuda", "--import", "faults", shell.write("p.py", program)
    )
    assert (done.out.count("reproducer: "), "5 OPS WRONG" in done.out) == (5, True)
    # Many singular vectors are right, so their script knows only the wrong ones that were seen.
    shell.write("faults.py", faults.replace("0 * left", "2 * left"))
    [script] = shell.folder.glob("greenproof-run/reproducers/*svd*.py")
    assert shell.python(script).code == 4
