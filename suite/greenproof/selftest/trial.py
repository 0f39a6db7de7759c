"""Runs the real command once per variant, and compares what it says with what it should."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from greenproof.records import audit, findings, provenance, runs
from greenproof.records.selftests import HEALTHY, Selftest, Trial
from greenproof.selftest.catalogue import VARIANTS, Variant
from greenproof.support import processes, resources
from greenproof.support.errors import CommandError, Exit, is_out_of_memory

_LONGEST_RUN = 7200  # seconds


def _judge(variant: Variant, profile: str) -> runs.Run | str:
    """The run, or what the command said instead."""
    with tempfile.TemporaryDirectory() as out:
        command = processes.python("greenproof", "run", "--device", variant.device)
        command += ["--import", "greenproof.selftest.planted", "--profile", profile]
        command += ["--suite", variant.suite, "--fail-fast", "--jobs", "1", "--out", out]
        command += ["-k", variant.selection] if variant.selection else []
        variables = {"GREENPROOF_VARIANT": variant.name, "OMP_NUM_THREADS": "1", "TMPDIR": out}
        done = processes.run(command, timeout=_LONGEST_RUN, variables=os.environ | variables)
        if Path(out, "run.json").exists():
            return audit.read_run(Path(out, "run.json"))
    refused = done.code == Exit.UNAVAILABLE and "a first kernel failed" in done.last_error
    return "unavailable" if refused else f"no run ({done.last_error})"


def _accident(variant: Variant, run: runs.Run) -> runs.Check | None:
    """An error that the variant has not planted, if nothing else has failed."""
    if any(check.status == "fail" for check in run.checks):
        return None
    errors = (check for check in run.checks if check.status == "error")
    lost = (each for each in errors if each.crashed or is_out_of_memory(each.detail or ""))
    return next(lost if variant.raises else errors, None)


def _trial(variant: Variant, profile: str = "quick") -> Trial:
    run = _judge(variant, profile)
    caught: list[runs.Check] = []
    if isinstance(run, str):
        if profile == "quick" and "selects no check" in run:
            return _trial(variant, "full")
        outcome = run
    elif accident := _accident(variant, run):
        outcome = f"no verdict ({accident.id} ended in an error)"
    else:
        failed = [check for check in run.checks if check.failed]
        warned = [c for c in run.checks if c.status == "warn" and not c.rule.has_two_limits]
        caught = failed or warned
        outcome = "warn" if caught and not failed else run.verdict
        if profile == "quick" and variant.kind != HEALTHY and not (caught or run.stopped):
            return _trial(variant, "full")
    first = findings.by_cause(caught)[0].title if caught else None
    named = variant.op is None or first == f"op {variant.op}"
    trial = Trial(
        *(variant.name, variant.kind, variant.description, variant.source, variant.device),
        as_expected=outcome == variant.expected and named,
        outcome=outcome,
        profile=profile,
        caught_by=[check.id for check in caught],
        first_finding=first,
    )
    mark = "ok" if trial.as_expected else "WRONG"
    print(f"{mark:5} {trial.name}: {outcome}" + (f", {first}" if first else ""), flush=True)
    return trial


def run(only: list[str], jobs: int) -> Selftest:
    if unknown := [name for name in only if name not in VARIANTS]:
        raise CommandError(f"unknown variant {unknown[0]!r}. Choose from {', '.join(VARIANTS)}.")
    chosen = [VARIANTS[name] for name in dict.fromkeys(only or VARIANTS)]
    started = time.monotonic()
    with ThreadPoolExecutor(jobs or min(resources.cores(), resources.MOST_JOBS)) as pool:
        try:
            trials = list(pool.map(_trial, chosen))
        finally:  # after an interruption, the pool would wait for the runs that have begun
            pool.shutdown(wait=False, cancel_futures=True)
            processes.end_all()
    return Selftest(
        suite=provenance.suite(),
        date=provenance.now(),
        seconds=round(time.monotonic() - started),
        partial=len(chosen) < len(VARIANTS),
        trials=trials,
    )
