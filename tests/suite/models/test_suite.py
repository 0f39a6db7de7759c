"""The models suite on the emulator, with faults; and both new suites on the healthy variants."""

import pytest
import torch

from greenproof.records.selftests import HEALTHY
from greenproof.selftest.catalogue import VARIANTS
from greenproof.sweeps.ops.table import SWEPT

MODELS = ("--suite", "models")


@pytest.mark.models
def test_a_small_fault_is_blamed_on_its_op_with_a_reproducer(acme, shell):
    code = "interceptors['rsqrt'] = lambda op, x: op(x) * 1.0001"
    done = acme(code, *MODELS, "-k", "ops[lora-float32]")
    [check] = done.checks("fail")
    assert (done.code, check["cause"], "norm" in check["detail"]) == (1, "rsqrt", True)
    assert shell.python(done.folder / check["reproducer"]).code == 1


@pytest.mark.models
@pytest.mark.parametrize("model", ["lora-float32", "diffusion-float32-math"])
def test_a_fault_that_no_op_shows_is_caught_end_to_end(acme, model):
    code = """
    def silu(x):  # as a backend's own autograd kernel might, it calls the wrong ops
        return x * torch.sigmoid(1.01 * x)
    library = torch.library.Library("aten", "IMPL")
    library.impl("silu", silu, "AutogradPrivateUse1")
    """
    statuses = acme(code, *MODELS, "-k", f"[{model}]").statuses
    assert statuses == {f"models.ops[{model}]": "pass", f"models.end_to_end[{model}]": "fail"}


@pytest.mark.models
def test_a_missing_op_is_named(acme):
    done = acme("", *MODELS, "-k", "[lora-half]", personality="missing_ops=frozenset({'cos'})")
    [missing] = done.run["missing_ops"]
    assert (done.code, missing["name"], missing["checks"]) == (1, "cos", 2)


@pytest.mark.models
def test_every_op_of_the_models_is_in_the_ops_suite():
    from greenproof.capture.call import HOST
    from greenproof.conformance.models.test_models import cases
    from greenproof.models.programs import Precision, Setting
    from greenproof.shadow import Shadow

    with Shadow("cpu") as seen:
        for program, precision, backend in (case.values for case in cases()):
            if backend in (None, "math"):
                program(Setting(HOST, precision or Precision(torch.bfloat16), 0))()
    # An entry's backward pass reaches the backward ops, and attention's entry its fused ones.
    others = {op.name for op in seen.result.ops} - SWEPT
    assert {n for n in others if "backward" not in n and "scaled_dot_product" not in n} == set()


@pytest.mark.suites
@pytest.mark.parametrize("suite", ["models", "ops"])
@pytest.mark.parametrize("name", [n for n, each in VARIANTS.items() if each.kind == HEALTHY])
@pytest.mark.parametrize("seed", range(5))
def test_no_healthy_variant_fails(shell, name, suite, seed):
    options = ["--import", "greenproof.selftest.planted", "--device", VARIANTS[name].device]
    shell.seconds = 3600
    done = shell("run", "--suite", suite, "--seed", seed, *options, GREENPROOF_VARIANT=name)
    assert done.code == 0, done.out
