"""A backend that is half built: what is missing, what is blamed, and what it printed."""

import datetime
import json
import re

import pytest

from greenproof.records import waivers
from greenproof.records.runs import Waiver

MISSING = ["log1p", "sgn", "index_select", "nll_loss_backward", "native_layer_norm_backward"]
SILU_TAIL = """
def silu(op, x, **kwargs):
    y, tail = op(x, **kwargs), x.shape[-1] % 64 if x.dim() and x.shape[-1] > 64 else 0
    if tail:
        y[..., -tail:] = x[..., -tail:] * (x[..., -tail:] / 4 + 0.5).clamp(0, 1)
    return y
interceptors["silu"] = silu
"""
BAD_COPY = """
def copy(op, x, *args, **kwargs):
    y = op(x, *args, **kwargs)
    return y.zero_() if y.dtype == torch.bool else y
interceptors["_to_copy"] = copy
"""
SCALED = 'interceptors["{op}"] = lambda op, *args, **kwargs: op(*args, **kwargs).mul_({factor})\n'


def lacking(*ops):
    return f"missing_ops=frozenset({ops})"


def causes(done):
    bad = ("fail", "error", "missing")
    return {check.get("cause") for check in done.run["checks"] if check["status"] in bad}


@pytest.mark.slow
def test_six_faults_are_six_causes_and_a_seventh_is_a_regression(acme):
    def run(code, *words):
        return acme(code, *words, personality=lacking(*MISSING))

    first = run(SILU_TAIL)
    assert (first.code, causes(first)) == (1, {"silu", *MISSING})
    assert {op["name"] for op in first.run["missing_ops"]} == set(MISSING)
    first.folder.rename(first.folder.with_name("old"))

    same = run(SILU_TAIL, "--baseline", "old")
    assert (same.code, same.run["verdict"]) == (0, "not-conformant"), same.out
    worse = run(SILU_TAIL + SCALED.format(op="cos", factor=1.01), "--baseline", "old")
    assert (worse.code, bool(re.search(r"New failures.*\n +op cos", worse.out))) == (1, True)


def test_missing_ops_are_ranked_by_the_checks_that_they_block(acme):
    selection = "ops.accuracy[sum or [cos-values] or kernel"
    done = acme("", "-k", selection, personality=lacking("sum", "cos"))
    first, *_ = missing = done.run["missing_ops"]
    assert (done.code, causes(done), done.checks("error")) == (1, {"sum", "cos"}, [])
    assert [op["checks"] for op in missing] == sorted(op["checks"] for op in missing)[::-1]
    assert "float32" in first["types"]
    assert first["schemas"][0].startswith(f"aten::{first['name']}")
    assert ("Missing ops" in done.out, "Failures" in done.out) == (True, False)


ONLY_COPIES = """
from greenproof.emulator import device
run = device.Emulator.run
def only_copies(self, op, name, *args, **kwargs):
    if name not in ("empty", "empty_strided", "copy_", "_to_copy"):
        raise NotImplementedError(f"Could not run 'aten::{name}' with arguments from 'acme'")
    return run(self, op, name, *args, **kwargs)
"""


def test_a_device_with_only_allocation_and_copies_gets_a_run(shell):
    shell.write(
        "plug_in.py",
        ONLY_COPIES
        + "device.Emulator.run = only_copies\n"
        + "from greenproof.emulator import Personality, registration\n"
        + "registration.register(device.Emulator(Personality('acme')))\n",
    )
    selection = "round_trip or [cos-values] or [mm-values] or probes"
    done = shell("run", "--import", "plug_in", "--device", "acme", "-k", selection)
    assert (done.code, done.statuses["copies.round_trip[float32]"]) == (1, "pass"), done.err
    assert done.checks("error") + done.checks("fail") == []
    assert {"cos", "mm"} <= causes(done)
    assert "UNKNOWN HARDWARE" in done.out


def test_the_judge_runs_nothing_on_the_device(acme):
    judges = lacking("abs", "abs_", "sub", "max", "isnan", "ne", "eq", "where", "equal")
    done = acme("", "-k", "ops.accuracy[zeros or ops.accuracy[eye", personality=judges)
    assert set(done.statuses.values()) == {"pass"}


def test_a_bad_copy_explains_only_the_checks_that_need_it(acme):
    selection = "round_trip[bool] or [cos-values] or ops.accuracy[where"
    done = acme(BAD_COPY + SCALED.format(op="cos", factor=2), "-k", selection)
    blamed = {check["id"]: check["cause"] for check in done.checks("fail")}
    assert (blamed.pop("ops.accuracy[cos-values]"), set(blamed.values())) == ("cos", {"copy"})
    assert len(blamed) > 1


def test_the_worst_comes_first_though_it_is_met_last(acme):
    code = SCALED.format(op="exp", factor=1 + 2e-6) + SCALED.format(op="mm", factor=1.11)
    done = acme(code, "-k", "[exp-values] or ops.accuracy[mm")
    assert re.findall(r"\d\. op (\w+): off by ([^,\s]+)", done.out)[0] == ("mm", "11%")
    assert causes(done) == {"exp", "mm"}


@pytest.mark.parametrize("then", ["return op(x).neg_()", "os.abort()"])
def test_what_the_backend_prints_is_kept_with_its_check(acme, then):
    code = f"""
    import ctypes
    def cos(op, x):
        os.write(2, b"noise" * 10000 + b"\\n")
        ctypes.CDLL(None).puts(b"shader 7 failed to compile")
        ctypes.CDLL(None).fflush(None)
        {then}
    interceptors["cos"] = cos
    """
    done = acme(code, "-k", "[cos-values] or [sin-values]")
    outputs = {check["id"]: check.get("output") for check in done.run["checks"]}
    assert outputs["ops.accuracy[sin-values]"] is None
    assert len(outputs["ops.accuracy[cos-values]"]) <= 600
    assert "printed: shader 7 failed to compile" in done.out


def test_doctor_says_what_works(acme, shell):
    acme(SCALED.format(op="cos", factor=2), "--help", personality=lacking("log1p"))
    out = shell("doctor", "--import", "plug_in").out
    wanted = ("acme: partly usable", "wrong ops: cos", "missing ops: log1p")
    assert [line for line in wanted if line not in out] == [], out


@pytest.mark.parametrize("suite", ["core", pytest.param("ops", marks=pytest.mark.slow)])
def test_a_command_lists_the_ops_that_a_suite_needs(shell, suite):
    listed = json.loads(shell("ops", "--suite", suite, "--json").out)["suites"][suite]
    required = {op["name"] for op in listed if op["required"]}
    assert {"mm", *MISSING} <= required
    assert all(op["schema"].startswith("aten::") for op in listed)


def test_an_op_that_reshapes_its_output_is_no_fault_of_views(acme):
    done = acme("", "--suite", "ops", "-k", "upstream[linear-strided-out]")
    assert [check.get("cause") for check in done.run["checks"]] in (["linear"], [None])


@pytest.mark.parametrize("factor", ["1.00001", "torch.nan"])
def test_a_miss_does_not_make_an_error_waivable(acme, shell, factor):
    code = f"""
    def cos(op, x, **kwargs):
        if x.numel() == 1:
            raise RuntimeError("launch failure")
        return op(x, **kwargs).mul_({factor})
    interceptors["cos"] = cos
    """
    expires = datetime.date.today() + datetime.timedelta(9)
    scope = {"device": "acme", "torch_version": ">=2", "expires": expires}
    waiver = Waiver(check="ops.accuracy[cos-*]", reason="Rough", link="https://a.example", **scope)
    shell.write("waivers.toml", waivers.to_toml([waiver]))
    done = acme(code, "-k", "[cos-sizes]", "--waivers", "waivers.toml")
    assert (done.code, "launch failure" in done.out, "cannot be waived" in done.out) == (1, 1, 1)


def test_a_missing_op_is_not_taken_for_a_bad_copy(acme):
    code = BAD_COPY + 'interceptors["where"] = raising(NotImplementedError("no kernel yet"))'
    assert causes(acme(code, "-k", "ops.accuracy[where.self-values]")) == {"where"}


DROPPED_ERROR = """
import ctypes
registration._Guard._raise_pending = ctypes.pythonapi.PyErr_Clear
"""


def test_a_missing_backward_op_is_named_though_python_drops_its_error(acme):
    words = "--suite", "ops", "-k", "[elu-float32"
    done = acme(DROPPED_ERROR, *words, personality="missing_ops=frozenset({'elu_backward'})")
    assert [check["cause"] for check in done.checks("missing")] == ["elu_backward"]
