"""What is known to be wrong in three real backends stays found, blamed and reproducible."""

import re

import pytest

pytestmark = pytest.mark.backends


def leading_ops(judged):
    failures = judged.done.stdout.partition("Failures, by cause")[2]
    return re.findall(r"(?m)^  \d+\. op (\w+)", failures)


def test_on_mesa_22_the_product_and_the_cholesky_factor_lead(mesa_22):
    first, rest = leading_ops(mesa_22)[:4], leading_ops(mesa_22)[4:]
    assert ({"mm", "linalg_cholesky_ex"} <= set(first), "exp" in rest) == (True, True)
    assert "ON THE HOST" in mesa_22.done.stdout


def test_mesa_26_has_them_fixed_and_keeps_its_rough_exp(mesa_26):
    fixed = mesa_26.done.stdout.partition("Fixed, against the baseline")[2]
    assert {"mm", "linalg_cholesky_ex"} <= set(re.findall(r"op (\w+)", fixed))
    assert (mesa_26.done.returncode, mesa_26.run["verdict"]) == (0, "not-conformant")
    assert "exp" in leading_ops(mesa_26)


def test_the_choleskys_reproducer_passes_on_the_new_driver(mesa_22, mesa_26):
    script, *_ = mesa_22.folder.glob("reproducers/linalg_cholesky_ex-*.py")
    assert mesa_26(script).returncode == 0


def test_on_webgpu_the_first_screen_has_the_in_place_fault_and_the_missing_ops(webgpu):
    screen = "\n".join(webgpu.done.stdout.partition("Failures, by cause")[2].splitlines()[:40])
    assert ("aten.neg_" in screen, "Missing ops" in screen) == (True, True), screen
    assert not {"zeros", "eye"} & set(leading_ops(webgpu))
    assert "UNKNOWN HARDWARE" in webgpu.done.stdout


def test_on_torchax_views_are_blamed_and_not_what_writes_through_them(torchax):
    assert leading_ops(torchax)[0] == "as_strided"
    causes = {check["id"]: check.get("cause") for check in torchax.run["checks"]}
    writers = [f"ops.accuracy[{op}-layouts]" for op in ("copy_", "fill_.Scalar", "add.Tensor")]
    assert {causes[check] for check in writers} == {"as_strided"}


@pytest.mark.parametrize("backend", ["mesa_22", "mesa_26", "webgpu", "torchax"])
def test_every_reproducer_that_is_offered_fails(request, backend):
    judged = request.getfixturevalue(backend)
    scripts = {check["reproducer"] for check in judged.run["checks"] if "reproducer" in check}
    assert {judged(script).returncode for script in scripts} == {1}
