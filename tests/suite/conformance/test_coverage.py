"""The specification, the checks and the workload's ops stay in step."""

import json
import re

import pytest

from greenproof.records import manifest, specification
from greenproof.support.settings import SUITES
from greenproof.sweeps.core.table import ROWS


def test_the_document_states_every_requirement(root):
    document = (root / "docs/specification.md").read_text()
    stated = re.findall(r"^\| (\d\.\d+) \| ([a-z ]+) \| \*\*(.+?)\.\*\*", document, re.MULTILINE)
    assert stated == [(n, r.level.value, r.title) for n, r in specification.REQUIREMENTS.items()]
    assert f"Version {specification.VERSION}" in document
    checks = [c for suite in SUITES for c in manifest.load(specification.VERSION, suite).checks]
    needs = {name for entry in checks for name in entry.needs or ()}
    needs = {name for name in needs if "-attention-" not in name}
    assert [name for name in needs if f"`{name}`" not in document] == []


@pytest.mark.parametrize("profile", ["quick", "full"])
def test_every_requirement_has_checks_and_every_check_a_requirement(shell, profile):
    shell.write(
        "listing.py",
        """
        import json
        from greenproof.conformance.marks import check_id, requirement_of
        def pytest_collection_finish(session):
            json.dump([(check_id(i), requirement_of(i)) for i in session.items], open("ids", "w"))
        """,
    )
    command = ["-m", "pytest", "-p", "listing", "--pyargs", "greenproof.conformance", "--co"]
    assert shell.python(*command, GREENPROOF_PROFILE=profile, GREENPROOF_DEVICE="cpu").code == 0
    ids, numbers = zip(*json.loads((shell.folder / "ids").read_text()), strict=True)
    compiled = {"4.5"} if profile == "quick" else set()  # compiling takes longer than all the rest
    assert set(numbers) == set(specification.of_suite("core")) - compiled
    # Unique, free of white space, and so fit for -k.
    assert len({each for each in ids if re.fullmatch(r"[\w.\[\]-]+", each)}) == len(ids)


RECORD_OPS = """
import sys
from greenproof import emulator, problems
from greenproof.capture.census import Census
from greenproof.oracles.kernel import GREENS
from greenproof.support.settings import Settings
from greenproof.subjects import Branch
from greenproof.subjects.reference import Greenfit
from greenproof.device.under_test import open_dut
import greenfit

dut = open_dut(Settings(sys.argv[1]))
dut.can.as_dict()
greenfit.reference_path._BLOCK = 2000  # several blocks
greenfit.backends.base.IN_CACHE = greenfit.blocks.Blocking(100, 2000, base_two=True)
branches = [Branch(tf32=True), Branch("mps"), Branch("generic", solver="hybrid")]
branches += [Branch("generic", solver="device64")] * dut.can.cholesky64
branches += [Branch(mixed=mode) for mode in ("float16", "bfloat16", "float8")]
for number, operator in enumerate(GREENS):
    for branch in branches if number < 2 else branches[:2]:
        options = {"operator": operator, "classify": number % 2, "epochs": 1, "patience": 1}
        problem = problems.fit_problem("tiny", 0, **options)
        learner = Greenfit().learner(problem, dut.device, branch)
        with Census(dut.device) as taken:
            learner.fit()
        # On the CPU the census cannot tell a device's work from the host's checks of the labels.
        print(*{event.op for event in taken.events if event.kind != "host"})
phi, y, _ = problems.solve_case(problems.SolveShape(200, 24, 2), 0)
for method in ("device", "hybrid") * (not dut.is_host):
    with Census(dut.device) as taken:
        greenfit.solve(phi.to(dut.device), y.to(dut.device), l2=1e-7, method=method)
    print(*{event.op for event in taken.events if event.kind != "host"})
"""
LABEL_CHECKS = {
    "aten.min.default",
    "aten.aminmax.default",
    "aten.scatter_.value",
    "aten.lift_fresh.default",
}


@pytest.mark.parametrize(
    "device", ["cpu", *(pytest.param(d, marks=pytest.mark.slow) for d in ("sim-cuda", "sim-mps"))]
)
def test_every_op_of_the_workload_has_a_row(shell, device):
    done = shell.python(shell.write("ops.py", RECORD_OPS), device)
    dispatched = set(done.out.split()) - (LABEL_CHECKS if device == "cpu" else set())
    assert (done.code, "aten.linalg_cholesky_ex.default" in dispatched) == (0, True), done.err
    assert dispatched - {str(op) for row in ROWS for op in row.ops} == set()


def test_no_required_check_needs_what_a_device_may_lack():
    known = manifest.load(specification.VERSION)
    required = [e for e in known.checks if known.requirements[e.requirement] == "required"]
    assert [entry.id for entry in required if entry.needs] == []
