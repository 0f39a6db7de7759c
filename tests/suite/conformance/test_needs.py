"""An absent feature leaves its checks out, and says so. A broken one never does."""

import json

import pytest

CHOLESKY = "cholesky_refuses[zero] or feature[cholesky_ex]"

# Runs the real probes and the real check of them, on the emulator, with one planted fault a round.
PLANT_FAULTS = """
import itertools, json, random, torch
from greenfit import devices
from greenfit.devices.capabilities import FEATURES, _capabilities
from greenproof import emulator
from greenproof.conformance.expect import Expect
from greenproof.conformance.core.test_probes import test_feature
from greenproof.support.settings import Settings
from greenproof.device.under_test import open_dut

emulator.install("acme", emulator.Personality())
dut, draw, rounds = open_dut(Settings("acme")), random.Random(0), []
OPS = {
    "float64": ("sub", torch.float64),
    "float16": ("mm", torch.float16),
    "bfloat16": ("mm", torch.bfloat16),
    "float8": ("_to_copy", torch.float8_e4m3fn),
    "fused_adamw": ("_fused_adamw_", None),
    "cholesky_ex": ("linalg_cholesky_ex", None),
    "solve_triangular": ("linalg_solve_triangular", None),
    "cholesky_solve": ("cholesky_solve", None),
    "lstsq": ("linalg_lstsq", None),
}
KINDS = [RuntimeError, TypeError, ValueError, OSError, AssertionError, KeyError, MemoryError,
         torch.OutOfMemoryError, torch.linalg.LinAlgError, NotImplementedError]
WORDS = ["", "not implemented", "unsupported", "Could not run it", "other supported backends",
         "invalid argument type", "CUBLAS_STATUS_NOT_SUPPORTED", "does not support this stream",
         "float16 gemm: unsupported workspace", "double free in an unsupported state"]
VALUES = [0, 1.5, -1, 1.25, float("nan"), float("inf")]

for _ in range(400):
    feature = draw.choice(list(OPS))
    name, dtype = OPS[feature]
    first, count = draw.choice([0, 0, 1]), draw.choice([1, 2, 3, 10**9])
    error = draw.choice(KINDS)(draw.choice(WORDS)) if draw.random() < 0.7 else None
    calls, struck, factor = itertools.count(), [], draw.choice(VALUES)

    def kernel(op, *args, **kwargs):
        result = op(*args, **kwargs)
        output = args[0][0] if feature == "fused_adamw" else result
        output = output[0] if isinstance(output, tuple) else output
        if dtype in (None, output.dtype) and first <= next(calls) < first + count:
            struck.append(True)
            if error is not None:
                raise error
            output.copy_(output.double() * factor)
        return result

    emulator.interceptors.clear()
    emulator.interceptors[name] = kernel
    _capabilities.cache_clear()
    lacking = [f for f in FEATURES if dut.can.settle(f).outcome in ("absent", "narrowed")]
    failed = []
    for each in FEATURES:
        try:
            test_feature(Expect(), dut, each)
        except (AssertionError, RuntimeError):
            failed.append(each)
    is_absent = type(error) is NotImplementedError and first == 0 and count == 10**9
    rounds.append([f"{feature} {error!r} {factor} {first} {count}", bool(struck), is_absent,
                   feature in lacking, failed])
print(json.dumps(rounds))
"""


def test_whatever_goes_wrong_in_a_probe_fails_its_check(shell):
    done = shell.python(shell.write("plant.py", PLANT_FAULTS))
    assert done.code == 0, done.err
    rounds = json.loads(done.out)
    for fault, has_struck, is_absent, is_lacking, failed in rounds:
        assert has_struck, fault
        assert (is_lacking and not failed) if is_absent else failed, fault
    assert {is_absent for _, _, is_absent, _, _ in rounds} == {True, False}


@pytest.mark.parametrize(
    ("kernel", "evidence"),
    [
        ("raising(RuntimeError('Try the other supported backends.'))", "other supported backends"),
        ("raising(TypeError('not subscriptable'))", "TypeError: not subscriptable"),
        ("lambda *args, **kwargs: os.abort()", "Aborted"),
    ],
    ids=["wording", "type", "crash"],
)
def test_a_cholesky_that_always_fails_is_an_error(acme, kernel, evidence):
    done = acme(f"interceptors['linalg_cholesky_ex'] = {kernel}", "-k", CHOLESKY)
    assert (done.code, list(done.statuses.values())) == (1, ["error", "error"])
    [found] = [each for each in done.run["capabilities"] if each["name"] == "cholesky_ex"]
    assert (found["outcome"], evidence in found["evidence"]) == ("error", True)


@pytest.mark.parametrize(
    ("op", "kernel", "selection", "statuses"),
    [
        ("linalg_cholesky_ex", "refuses_once()", CHOLESKY, ["pass", "error"]),
        ("sub", "float64_zeros", "sub.Tensor-float64 or feature[float64]", ["fail", "fail"]),
    ],
    ids=["refuses-once", "float64-zeros"],
)
def test_one_bad_probe_switches_no_check_off(acme, op, kernel, selection, statuses):
    code = f"from greenproof.selftest.device_faults import *; interceptors[{op!r}] = {kernel}"
    done = acme(code, "-k", selection)
    assert (done.code, list(done.statuses.values())) == (1, statuses)


def test_a_feature_that_vanishes_in_the_soak_fails_the_run(acme):
    code = """
        if Path("ran").exists():
            interceptors["linalg_cholesky_ex"] = raising(NotImplementedError())
        Path("ran").touch()
    """
    done = acme(code, "-k", CHOLESKY, "--soak", "120")
    assert (done.code, list(done.statuses.values())) == (1, ["error", "error"])


def test_an_absent_feature_is_left_out_with_the_runtimes_own_words(acme):
    done = acme("", "-k", CHOLESKY, personality="missing_ops={'linalg_cholesky_ex'}")
    assert (done.code, list(done.statuses.values())) == (4, ["unsupported", "pass"])
    assert "1 check: needs cholesky_ex: NotImplementedError: aten::linalg_cholesky_ex" in done.out


def test_a_refusal_may_name_the_type_as_torch_prints_it(acme):
    code = """
        def sub(op, x, *args, **kwargs):
            if x.dtype == torch.float64:
                raise TypeError(f"acme doesn't support {x.dtype}")
            return op(x, *args, **kwargs)
        interceptors["sub"] = sub
    """
    done = acme(code, "-k", "sub.Tensor-float64 or feature[float64]")
    assert list(done.statuses.values()) == ["unsupported", "pass"]


def test_only_a_declared_need_can_skip_a_check(acme):
    code = "import pytest; interceptors['cos'] = lambda *args, **kwargs: pytest.skip('no cosine')"
    assert list(acme(code, "-k", "accuracy[cos-values]").statuses.values()) == ["error"]


def test_no_probe_is_judged_as_part_of_a_fit(acme):
    code = """
        from greenproof.selftest.device_faults import float64_as_float32
        interceptors["sub"] = float64_as_float32
    """
    assert list(acme(code, "-k", "shadowed").statuses.values()) == ["pass"]


def test_a_sync_debug_mode_that_only_prints_passes_nothing_and_fails_nothing(acme):
    code = "vars(torch.acme).update(get_sync_debug_mode=int, set_sync_debug_mode=print)"
    done = acme(code, "-k", "waits_that")
    assert (list(done.statuses.values()), "did not report" in done.out) == (["unsupported"], True)


def test_a_product_outside_the_vendors_switch_fails_requirement_3_4(acme):
    code = """
        import contextlib, greenfit.solvers
        from greenfit.precision import matmul_precision
        Acme.full_precision = lambda self: contextlib.nullcontext()
        greenfit.solvers.full_precision = lambda device: matmul_precision(tf32=False)
    """
    assert list(acme(code, "-k", "callers_tf32").statuses.values()) == ["fail"]


def test_transfers_do_not_pass_where_waits_are_known_to_be_hidden(acme):
    done = acme("Acme.hidden_waits = lambda self: 'it is MAGMA'", "-k", "transfers[regress]")
    assert list(done.statuses.values()) == ["unsupported"]
    assert "needs visible-waits: it is MAGMA" in done.out
