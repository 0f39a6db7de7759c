"""The CPU branch keeps its bits: against a baseline, against itself, and across commits."""

from concurrent.futures import Future

import pytest
import torch

from greenproof import problems
from greenproof.conformance.expect import Expect
from greenproof.conformance.marks import child, limit, needs, requirement
from greenproof.identity import cpu_fits, digests
from greenproof.oracles import baseline
from greenproof.problems import SolveShape
from greenproof.subjects import Subject
from greenproof.support.settings import Settings

Fresh = Future[digests.BuildDigests]
pytestmark = limit(None)


@requirement("5.1")
@pytest.mark.parametrize("case", cpu_fits.CASES)
def test_baseline(expect: Expect, subject: Subject, seed: int, case: str) -> None:
    problem = cpu_fits.problem(case, seed)
    expect.same_bits(
        "against the baseline", cpu_fits.cpu_fit(subject, problem), baseline.fit(problem)
    )


@requirement("5.2")
@limit(0)
def test_repeated_solves(expect: Expect, subject: Subject, seed: int) -> None:
    case = problems.solve_case(SolveShape(1024, 32, 3), seed)
    patterns = {cpu_fits.digest({"w": subject.solve(*case, "lstsq")[0]}) for _ in range(50)}
    expect.at_most("further bit patterns in 50 equal solves", len(patterns) - 1, 0)


@requirement("5.2")
def test_repeated_fits(expect: Expect, subject: Subject, seed: int) -> None:
    first, second = (
        cpu_fits.cpu_fit(subject, cpu_fits.problem("gaussian", seed)) for _ in range(2)
    )
    expect.same_bits("two fits from one seed", first, second)


@requirement("5.2")
@child(threads=torch.get_num_threads(), cases=["small"])
def test_fresh_process(expect: Expect, subject: Subject, fresh: Fresh) -> None:
    here = cpu_fits.digest(cpu_fits.cpu_fit(subject, cpu_fits.problem("small")))
    expect.that(fresh.result().digests["small"] == here, "a fresh process's results differ bitwise")


@requirement("5.3")
@needs("digests")
@child()
def test_committed_digests(expect: Expect, subject: Subject, fresh: Fresh) -> None:
    found = fresh.result()
    stored = digests.stored(found.key, Settings.from_environment().digests)
    if stored is None:
        raise RuntimeError(
            f"the digest process ran another build: {digests.describe_key(found.key)}"
        )
    changed = digests.differing(found, stored)
    expect.that(not changed, digests.describe_change(stored, changed))
