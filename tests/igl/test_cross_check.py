"""With equal parameters, greenfit and igl compute the same. `nox -s conformance-igl` runs these."""

from dataclasses import replace

import pytest

from greenproof import problems
from greenproof.numerics import measure
from greenproof.oracles import kernel, readout
from greenproof.subjects.loading import load_subject

pytestmark = pytest.mark.igl
SUBJECTS = ("greenfit", "igl")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("path", ["reference", "fast"])
@pytest.mark.parametrize("operator", kernel.GREENS)
def test_kernels_agree(operator, path, seed):
    case = problems.kernel_case(operator, problems.KernelShape(50, 19, 3, 3, masked=seed > 1), seed)
    if operator == "soft_box":  # igl's loses its digits where z > μ, which is a finding of its own
        z, anchors = -case.inputs["z"].abs(), case.inputs["anchors"].abs()
        case = replace(case, inputs=case.inputs | {"z": z / 2, "anchors": anchors / 2})
    ours, theirs = (
        load_subject(s).kernel(operator, case.inputs, case.mask, path) for s in SUBJECTS
    )
    _, allowed = kernel.expectations(case)["phi"]
    assert measure.compare("Φ", ours, theirs.double(), allowed).within


@pytest.mark.parametrize("shape", [(1024, 32, 3), (4096, 128, 16), (20, 40, 1)])
@pytest.mark.parametrize("method", ["lstsq", "device", "hybrid"])
def test_solvers_agree(method, shape):
    case = problems.solve_case(problems.SolveShape(*shape), 0)
    (ours, _), (theirs, _) = (load_subject(name).solve(*case, method) for name in SUBJECTS)
    around_theirs = replace(readout.solve(*case, refined=False), weights=theirs.double())
    assert (around_theirs.error(ours) <= around_theirs.allowed).all()


def test_the_peers_timed_work_is_defined_on_an_accelerator(shell):
    """On the emulator, which has no graph of igl's kind. Nothing is timed."""
    program = """
        from greenproof.benchmarks import peer, workloads
        from greenproof.device.under_test import open_dut
        from greenproof.support.settings import Settings

        dut = open_dut(Settings("sim-cuda"))
        works = [peer.beside_step(dut, "small", "greenfit")]
        workloads.can_replay = lambda dut: False
        works += [peer.beside_step(dut, "small", "igl")]
        for subject in "greenfit", "igl":
            works += [peer.beside_epoch("generic", dut, "small", subject)]
            works += [peer.beside_one_off("device", dut, "small", subject)]
        assert peer.beside_epoch("cpu", dut, "small", "igl") is None
        print([work.judge().right for work in works])
    """
    done = shell.python(shell.write("program.py", program))
    assert done.out == f"{[True] * 6}\n", done.err
