"""The measuring tools themselves: they must see what they claim to, and no limit may be vacuous."""

import math
import shutil
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from greenproof import census, limits, manifest, measure, problems, specification, tf32
from greenproof.conformance import test_fits, test_solvers
from greenproof.oracles import baseline, readout, step
from greenproof.primitives import rules, shadow, sweeps
from greenproof.primitives.call import Call, base_name
from greenproof.primitives.execution import run_case
from greenproof.primitives.judge import HOST, judge
from greenproof.primitives.sweeps import Case
from greenproof.primitives.table import ROWS
from greenproof.subjects.reference import Greenfit


@pytest.mark.parametrize(
    ("actual", "expected", "allowed", "within"),
    [
        ([1.0], [1.5], 0.5, True),
        ([1.0], [1.0], 0, True),
        ([1.0], [1.5], 0.4, False),
        ([1.0], [1.5], 0, False),
        ([math.nan], [1.0], 1e300, False),
        ([math.inf], [1.0], 1e300, False),
        ([1.0], [math.nan], 1, False),
        ([1.0], [2.0], math.nan, False),
        ([1.0], [2.0], math.inf, False),
        ([1.0, 1.0], [1.0], 1, False),
    ],
)
def test_compare(actual, expected, allowed, within):
    found = measure.compare("x", torch.tensor(actual), torch.tensor(expected), allowed)
    assert found.within is within


def test_same_bits_tells_the_zeros_apart():
    assert not measure.same_bits(torch.tensor(0.0), torch.tensor(-0.0))
    assert measure.same_bits(torch.tensor(math.nan), torch.tensor(math.nan))


@pytest.mark.parametrize(
    "row",
    [row for row in ROWS if base_name(row.op) not in rules.UNINITIALISED],
    ids=lambda r: r.name,
)
def test_each_op_is_refused_with_12_bits_or_one_wrong_element(row):
    case = Case(row.builds[0], row.sizes.typical[0])
    call = run_case(row, case, HOST, torch.Generator().manual_seed(1)).call
    first, *rest = call.map(torch.clone, HOST).run()
    wrong = first.contiguous().clone()
    wrong.view(-1)[-1] = (
        ~wrong.view(-1)[-1] if wrong.dtype == torch.bool else wrong.view(-1)[-1] + 1
    )
    assert not judge(call, [wrong, *rest]).measurement.within
    if first.is_floating_point() and first.any() and base_name(row.op) in rules.RULES:
        assert not judge(call, [first * (1 + 2**-13), *rest]).measurement.within


@pytest.mark.parametrize("name", test_solvers.QUICK)
def test_readout_oracle_agrees_with_lapack_and_its_limit_refuses_zero(name):
    case = problems.solve_case(test_solvers.QUICK[name], 0)
    expected = readout.solve(*case)
    anchors, targets = expected.weights.shape
    matrix = np.vstack([expected.phi, math.sqrt(expected.ridge) * np.eye(anchors)])
    other = np.linalg.lstsq(matrix, np.vstack([case.y.double(), np.zeros((anchors, targets))]))[0]
    assert (expected.error(torch.tensor(other)) < 1e-5 * expected.allowed).all()
    assert (expected.error(0 * expected.weights) > expected.allowed).all()


@pytest.mark.parametrize("method", ["lstsq", "device", "hybrid"])
def test_random_solves_stay_within_the_limit(method):
    random = np.random.RandomState(0)
    for seed in range(60):
        shape = problems.SolveShape(
            *random.randint(1, [400, 48, 6]),
            l2=10 ** random.uniform(-4, 1),
            noise=random.choice([0, 0.1, 10]),
            phi_scale=10 ** random.uniform(-8, 8),
            y_scale=10 ** random.uniform(-8, 8),
        )
        expected = readout.solve(*(case := problems.solve_case(shape, seed)))
        weights, ok = Greenfit().solve(*case, method)
        assert ok, shape
        assert (expected.error(weights) <= expected.allowed).all(), shape


@pytest.mark.parametrize(
    ("roundoff", "widest"), [(limits.U, 0.01), (limits.TF32_U, 0.5), (2**-8, 1)]
)
def test_step_limits_are_well_below_the_gradients(roundoff, widest):
    problem = problems.fit_problem("tiny", 0)
    state, batch = baseline.initial_parameters(problem), test_fits.draw_batch(problem)
    expected = step.expectations(problem, state, batch, roundoff)
    assert max(allowed / value.norm() for value, allowed in expected.values()) < widest


TRANSFERS = {
    "x.sum().item()": "read",
    "x.cpu()": "read",
    "x.tolist()": "read",
    "bool(x.sum() > 0)": "read",
    "x[x > 0]": "read",
    "x.nonzero()": "read",
    "torch.linalg.cholesky(x)": "read",
    "torch.equal(x, x)": "read",
    "host.to('sim')": "upload",
    "x.copy_(host)": "upload",
    "x[index]": "upload",
    "torch.tensor([1.0], device='sim')": "upload",
    "x.to('cpu', non_blocking=True)": "read",
    "host.to('sim', non_blocking=True)": "",
    "host + 1": "host",
    "x * 2 + torch.tensor(1.0)": "",
    "x[on_device]": "",
}


def test_the_census_sees_each_kind_of_transfer(shell):
    script = f"""
        import torch
        from greenproof import census, emulator
        emulator.install("sim-cuda")
        host, index = torch.eye(3), torch.tensor([0, 1])
        x, on_device = host.to("sim"), index.to("sim")
        for code in {list(TRANSFERS)}:
            with census.Census(x.device) as taken:
                eval(compile(code, "my/code.py", "eval"))
            print(*[f"{{e.kind}} {{e.site}}" for e in taken.events if e.kind != "device"])
    """
    seen = shell.python(shell.write("census_test.py", script)).out.splitlines()
    assert dict(zip(TRANSFERS, seen, strict=True)) == {
        code: kind and f"{kind} my/code.py:1" for code, kind in TRANSFERS.items()
    }


@pytest.mark.parametrize("wording", ["called a synchronizing CUDA operation", "another wording"])
def test_sync_debug_mode_is_counted_only_once_it_has_seen_a_known_wait(monkeypatch, wording):
    """Against a stand-in for torch.cuda, with the warning's text from torch's source."""
    modes = []
    module = SimpleNamespace(get_sync_debug_mode=lambda: 0, set_sync_debug_mode=modes.append)
    monkeypatch.setattr(torch.Tensor, "item", lambda _: warnings.warn(wording, stacklevel=1))

    def count():
        with census.runtime_waits(SimpleNamespace(module=module), HOST) as sites:
            torch.ones(1).item(), torch.ones(1).item()
            warnings.warn("a prototype feature", stacklevel=1)
        return len(sites)

    if wording == "another wording":
        with pytest.raises(RuntimeError, match="did not report the wait"):
            count()
    else:
        assert count() == 2
    assert modes == ["warn", 0]


def test_integers_are_compared_as_integers():
    call = Call(torch.ops.aten.clone.default, (torch.tensor([3, 2**61 + 1]),))
    assert judge(call, [call.args[0].clone()]).measurement.within
    found = judge(call, [torch.tensor([3, 2**61])]).measurement
    assert (found.within, f"[1] is {2**61}, expected {2**61 + 1}" in found.detail) == (False, True)


def test_every_op_with_a_gradient_mask_is_swept_with_every_mask():
    masked = {row.name for row in ROWS if "output_mask" in str(row.op._schema)}
    listed = manifest.load(specification.VERSION).of_profile("quick")
    assert {name for name in masked if f"ops.accuracy[{name}-masks]" in listed} == masked != set()
    assert len({case.output_mask for case in sweeps.by_mask(ROWS[0], 0)}) == 7


def test_the_shadow_judges_a_call_or_says_why_not():
    x = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))

    def work():
        with tf32.switched_on_through("allow_tf32"):
            x @ x
        x.erf(), torch.tensor([math.inf]).exp()

    assert shadow.shadow(work, HOST).not_judged == {
        ("mm", "reduced precision was on"),
        ("erf", "no limit"),
        ("exp", "an input was not finite"),
    }
    for product in (
        lambda: torch.addmm(x, x, x, beta=0.3, alpha=-70),
        lambda: torch.mm(x, x, out=x.new_zeros(4, 4)),
    ):
        seen = shadow.shadow(product, HOST)
        assert (seen.not_judged, 0 < seen.closest.measurement.share <= 1) == (set(), True)


@pytest.mark.parametrize(
    ("path", "old", "new", "changes"),
    [
        ("oracles/readout.py", "weights, allowed)", "weights, 1000 * allowed)", True),
        (
            "primitives/judge.py",
            "append((result, budget))",
            "append((result, budget * 1000 if budget is not None else None))",
            True,
        ),
        ("primitives/rules.py", "import math\n", "import math, os\n", False),
    ],
    ids=["readout", "judge", "import"],
)
def test_the_fingerprint_follows_the_allowed_errors(shell, root, path, old, new, changes):
    copy = shutil.copytree(root / "suite/greenproof", shell.folder / "copy/greenproof")
    source = (copy / path).read_text()
    assert old in source
    (copy / path).write_text(source.replace(old, new))
    options = ["--device", "cpu", "-k", "round_trip[bool]"]
    done = shell("run", *options, PYTHONPATH=shell.python_path(copy.parent))
    differs = done.run["suite"]["limits"] != manifest.load(specification.VERSION).limits
    assert differs is ("limit formulas are not those" in done.out) is changes
