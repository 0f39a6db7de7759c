"""Fixtures, and the hooks that turn each pytest item into a recorded check."""

import math
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import pytest
import torch

from greenfit.devices.switches import vendor_full_precision
from greenfit.devices.vendor import describe
from greenproof.conformance import blame, needs
from greenproof.conformance.expect import EXPECT, RESULT, Expect, Imprecise, Miss
from greenproof.conformance.marks import (
    DIGESTS_ON_DEMAND,
    FOLDER,
    MARKS,
    check_id,
    needs_of,
    op_of,
    requirement_of,
)
from greenproof.device.under_test import DeviceUnderTest, open_dut
from greenproof.diagnose import locations, reproducer
from greenproof.diagnose.missing import Missing, Raised, is_refusal
from greenproof.diagnose.suspect import Suspect
from greenproof.diagnose.witness import Witness
from greenproof.identity import digests
from greenproof.numerics import torch_defaults
from greenproof.records import reproducers, runs
from greenproof.records.runs import Check, Status
from greenproof.records.specification import REQUIREMENTS, Requirement
from greenproof.subjects import NotOffered, Subject
from greenproof.subjects.loading import load_subject
from greenproof.support import resources
from greenproof.support.errors import CommandError
from greenproof.support.settings import SUITES, Settings
from greenproof.support.text import anonymous, printable

_CHILD = pytest.StashKey[Future[digests.BuildDigests]]()
_LONGEST_DETAIL = 600

_children = ThreadPoolExecutor(max_workers=1)
settings = cache(Settings.from_environment)
# How bad the checks were that got a reproducer, by op and requirement.
_drafted: dict[tuple[str | None, str], list[float]] = defaultdict(list)


def _is_check(item: pytest.Item) -> bool:
    return item.path.parents[1] == FOLDER


def _rule(item: pytest.Item) -> Requirement:
    return REQUIREMENTS[requirement_of(item)]


def _is_for_greenfit_only(item: pytest.Item) -> bool:
    foreign = settings().subject != runs.REFERENCE_SUBJECT
    return foreign and _rule(item).reference_only


class _Lacking(Exception):
    """The one way to skip a check for the device's sake. A `pytest.skip` is an error."""


def _lack(item: pytest.Item, mark: str = "needs") -> _Lacking | None:
    for name in needs_of(item, mark):
        if (found := needs.settle(name, open_dut(settings()))).is_lacking:
            return _Lacking(f"needs {name}: {found.evidence}")
    return None


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    """A run imports only its own suite's folder."""
    others = (FOLDER / suite for suite in SUITES if suite != settings().suite)
    return collection_path in others or None


def pytest_configure(config: pytest.Config) -> None:
    for mark in MARKS:
        config.addinivalue_line("markers", mark)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    try:
        open_dut(settings())
        load_subject(settings().subject)
    except CommandError as error:
        pytest.exit(str(error), error.code)
    if settings().profile != "full":
        items[:] = [i for i in items if not (_is_check(i) and i.get_closest_marker("full"))]
    items.sort(key=lambda item: _rule(item).layer if _is_check(item) else 0)
    for item in filter(_is_check, items):
        item.extra_keyword_matches.add(check_id(item))
        if cell := item.get_closest_marker("cell"):
            item.extra_keyword_matches.add(cell.kwargs["family"])


def _start_child(item: pytest.Item) -> Future[digests.BuildDigests]:
    [marker] = item.iter_markers("child")
    return _children.submit(digests.in_fresh_process, settings().subject, **marker.kwargs)


def pytest_collection_finish(session: pytest.Session) -> None:
    """Start the digest processes now: they spend their time importing, beside the other checks."""
    if session.config.option.collectonly or session.config.stash.get(DIGESTS_ON_DEMAND, False):
        return
    for item in session.items:
        if item.get_closest_marker("child") and not (_is_for_greenfit_only(item) or _lack(item)):
            item.stash[_CHILD] = _start_child(item)


def pytest_runtest_setup(item: pytest.Item) -> None:
    # All at once and beforehand, or a probe would run inside whichever check came first.
    for name in needs.unsettled():
        needs.settle(name, open_dut(settings()))
    if not _is_for_greenfit_only(item) and (lack := _lack(item)):
        raise lack


@pytest.fixture
def fresh(request: pytest.FixtureRequest) -> Future[digests.BuildDigests]:
    """The digests of the child process that the check's `child` mark describes."""
    stash: pytest.Stash = request.node.stash
    return stash.get(_CHILD, None) or _start_child(request.node)


@pytest.fixture
def dut() -> DeviceUnderTest:
    return open_dut(settings())


@pytest.fixture
def device(dut: DeviceUnderTest) -> torch.device:
    return dut.device


@pytest.fixture
def subject(request: pytest.FixtureRequest, device: torch.device) -> Subject:
    """Only a check that takes this fixture can be left out for a subject's sake."""
    loaded, item = load_subject(settings().subject), request.node
    if _is_for_greenfit_only(item):
        raise NotOffered("only greenfit is held to this requirement")
    if (declines := getattr(loaded, "declines", None)) and (
        why := declines(check_id(item), device)
    ):
        raise NotOffered(why)
    return loaded


@pytest.fixture
def is_reference() -> bool:
    return settings().subject == runs.REFERENCE_SUBJECT


@pytest.fixture
def seed(request: pytest.FixtureRequest) -> int:
    """Each check's own, so that it draws the same numbers alone as in a whole run."""
    return zlib.crc32(f"{settings().seed} {check_id(request.node)}".encode())


@pytest.fixture
def expect(request: pytest.FixtureRequest) -> Expect:
    stash: pytest.Stash = request.node.stash
    return stash.setdefault(EXPECT, Expect())


@pytest.fixture(autouse=True)
def _default_settings(request: pytest.FixtureRequest, dut: DeviceUnderTest) -> Iterator[None]:
    """No check depends on what a plug-in or an earlier check has changed."""
    threads = torch.get_num_threads()
    # Where the host only computes oracles, it leaves cores to the other workers. It does so however
    # many there are, since the number of threads changes an oracle's last bits.
    is_host_judged = dut.is_host or _rule(request.node).is_bit_identity
    # Even an unchanged number is set: MKL chooses its threads differently until then.
    torch.set_num_threads(threads if is_host_judged else max(threads // resources.MOST_JOBS, 1))
    torch_defaults.restore()
    yield
    torch_defaults.restore()
    torch.set_num_threads(threads)
    dut.end_step()


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    expect = pyfuncitem.stash.setdefault(EXPECT, Expect())
    rule, device = _rule(pyfuncitem), open_dut(settings()).device
    try:
        outcome, miss = (yield), expect.miss
    except Miss as error:
        miss = error
    except Exception as error:
        if not (miss := expect.miss):
            is_ours = rule.is_bit_identity or isinstance(error, NotOffered)
            if not is_ours and (found := blame.for_an_error(pyfuncitem, error, device)):
                raise found from None
            raise
        expect.further_failure = str(error) if isinstance(error, Raised) else describe(error)
        is_missing = isinstance(error, Missing | NotOffered) or is_refusal(error)
        expect.further_error = not is_missing
    if miss:
        if rule.has_oracle:
            blame.for_a_miss(pyfuncitem, expect, device)
        raise miss
    if not expect.statements:
        raise RuntimeError("the check stated no expectation")
    if expect.imprecise:
        expect.cause, expect.closest = expect.imprecise
        expect.relative = expect.closest.relative
        raise Imprecise(expect.closest.detail)
    if lack := _lack(pyfuncitem, "needs_to_pass"):
        expect.closest = None
        raise lack
    return outcome


def _shortened(text: str) -> str:
    return printable(anonymous(text))[:_LONGEST_DETAIL]


def _status(item: pytest.Item, call: pytest.CallInfo[None]) -> tuple[Status, str | None]:
    if call.excinfo is None:
        return "pass", None
    error = call.excinfo.value
    if isinstance(error, _Lacking):
        return "unsupported", str(error)
    if isinstance(error, NotOffered) and runs.may_leave_out(
        settings().subject, requirement_of(item)
    ):
        return "unsupported", f"{settings().subject} does not offer this: {error}"
    if isinstance(error, Imprecise):
        return "warn", str(error)
    if isinstance(error, Missing):
        return "missing", str(error)
    if isinstance(error, Miss):
        level = _rule(item).level
        return "warn" if level.is_advisory(open_dut(settings()).backend) else "fail", str(error)
    if isinstance(error, Raised):
        return "error", str(error)
    place = call.excinfo.traceback[-1]
    return "error", f"{describe(error)} (at {Path(place.path).name}:{place.lineno + 1})"


def _reproducer(suspect: Suspect | None) -> str | None:
    if not settings().reproducers or not suspect:
        return None
    dut, folder = open_dut(settings()), Path(settings().reproducers)
    preamble = [f"import {module}" for module in settings().imports]
    with vendor_full_precision(dut.vendor):
        drafted = reproducer.draft(suspect, dut.recorder, folder, preamble)
    return drafted and f"{folder.name}/{drafted[0].name}"


def _result(item: pytest.Item, call: pytest.CallInfo[None]) -> Check:
    expect = item.stash.get(EXPECT, Expect())
    status, detail = _status(item, call)
    check = Check(check_id(item), requirement_of(item), status, seconds=round(call.duration, 2))
    # A passed measurement must not stand beside a failure that has another reason.
    if (closest := expect.closest) and (status == "pass" or not closest.within):
        finite = math.isfinite(closest.measured)
        check.measured = float(closest.measured) if finite else runs.UNBOUNDED
        check.limit = closest.limit
    if status == "unsupported" and call.excinfo and call.excinfo.errisinstance(NotOffered):
        check.not_offered = True
    if detail and expect.suspect and (wrong := expect.suspect.judgement.wrong) is not None:
        detail += f"; wrong: {locations.describe(wrong)}"
    if detail:
        check.detail = _shortened(detail)
    error = call.excinfo.value if call.excinfo else None
    if isinstance(error, Missing):
        check.cause, check.missing = error.op, True
        check.op_schema, check.op_types = error.schema, sorted(error.types) or None
    elif status in ("fail", "warn", "error"):
        check.cause = error.op if isinstance(error, Raised) else expect.cause or op_of(item)
        check.relative_error = expect.relative and float(f"{expect.relative:.2g}")
        own = expect.suspect and expect.suspect.judgement.recording.call.name
        others = (each for each in expect.wrong_ops.items() if each[0] not in (check.cause, own))
        check.also_wrong = {name: min(share, runs.UNBOUNDED) for name, share in others} or None
        check.further_failure = expect.further_failure and _shortened(expect.further_failure)
        check.further_error = expect.further_error or None
        # torch's own faults show on most devices, and each script costs a fresh process.
        is_wanted = settings().profile == "full" or not check.id.startswith("aten.upstream")
        drafted = _drafted[check.cause, check.requirement]
        if is_wanted and (len(drafted) < reproducers.TRIES or check.severity > 2 * max(drafted)):
            check.reproducer = _reproducer(expect.suspect)
            drafted += [check.severity] if check.reproducer else []
    if settings().calls and status != "unsupported":
        check.kept = expect.witness.keep(Path(settings().calls), check.id)
    return check


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, Any]:
    report = yield
    earlier = item.stash.get(RESULT, None)
    if call.when == "call" or (call.excinfo and not (earlier and earlier.failed)):
        check = item.stash[RESULT] = _result(item, call)
        if check.status == "warn":
            report.outcome, report.wasxfail = "skipped", f"advisory: {check.detail}"
        elif check.status in ("unsupported", "missing") and not check.failed:
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, check.detail)
    if EXPECT in item.stash:
        expect = item.stash[EXPECT]
        expect.suspect, expect.witness = None, Witness()  # they may hold large tensors
    return report
