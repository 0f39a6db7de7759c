"""A sample of the planted faults, and every healthy variant on fewer checks."""

import pytest

from greenproof.records.selftests import HEALTHY
from greenproof.selftest import trial
from greenproof.selftest.catalogue import VARIANTS

SLOWER = (
    *("no-refinement", "inplace-lost", "read-per-batch", "snapshot-aliases", "tf32-left-on"),
    *("tf32-in-the-gram", "clamp-swallows-nan"),
)


@pytest.mark.parametrize(
    "fault",
    [
        "upload-after-free",
        "large-integers",
        "ops-half-at-odd-offset",
        *(pytest.param(name, marks=pytest.mark.slow) for name in SLOWER),
    ],
)
def test_a_sample_of_the_selftest(shell, fault):
    done = shell("selftest", "--only", fault)
    assert (done.code, "1 of 1 planted faults were caught" in done.out) == (0, True), done.out


FIRST_HEALTHY, *OTHER_HEALTHY = (name for name, each in VARIANTS.items() if each.kind == HEALTHY)


@pytest.mark.parametrize(
    "name", [FIRST_HEALTHY, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_HEALTHY)]
)
def test_a_healthy_variant_passes_the_checks_that_it_strains(shell, name):
    ops = "[mm-values] or [addmm-values] or [sum-sizes] or [exp-values] or [silu-values]"
    others = "probes or shadowed or [masked-gabor] or tf32-off-native"
    others += " or (-consistent] and not device64)"
    options = ["--import", "greenproof.selftest.planted", "--device", VARIANTS[name].device]
    selection = f"{ops} or {others} or fits.gradients[native"
    done = shell("run", *options, "-k", selection, GREENPROOF_VARIANT=name)
    assert (done.code, set(done.statuses.values())) == (4, {"pass"}), done.out
    assert len(done.statuses) > 20


@pytest.mark.parametrize(
    ("name", "error", "is_caught"),
    [
        ("no-refinement", {}, False),
        ("reads-the-old-flag", {}, True),
        ("reads-the-old-flag", {"crashed": True}, False),
        ("reads-the-old-flag", {"detail": "RuntimeError: can't allocate memory"}, False),
    ],
)
def test_only_a_planted_error_catches_a_fault(monkeypatch, make_run, name, error, is_caught):
    run = make_run("error")
    vars(run.checks[-1]).update(error)
    monkeypatch.setattr(trial, "_judge", lambda *_: run)
    assert trial.run([name], 1).trials[0].as_expected == is_caught
