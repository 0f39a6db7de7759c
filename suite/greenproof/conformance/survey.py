"""Draws up the manifest of the current specification from the checks themselves. Needs torch."""

import io
import os
from contextlib import redirect_stdout
from unittest import mock

import pytest

from greenfit.devices.registry import BUILT_IN
from greenproof import emulator
from greenproof.conformance import allowances
from greenproof.conformance.marks import FOLDER, check_id, needs_of, requirement_of
from greenproof.conformance.needs import ALL_NEEDS
from greenproof.records import specification
from greenproof.records.manifest import ListedCheck, Manifest
from greenproof.support import files
from greenproof.support.errors import CommandError


def _entry(item: pytest.Item) -> ListedCheck:
    needs = needs_of(item) + needs_of(item, "needs_to_pass")
    limit = item.get_closest_marker("limit")
    if unknown := [name for name in needs if name not in ALL_NEEDS]:
        raise CommandError(
            f"{check_id(item)} needs {unknown[0]!r}. Add that to conformance/needs.py."
        )
    return ListedCheck(
        check_id(item),
        requirement_of(item),
        full=bool(item.get_closest_marker("full")) or None,
        limit=limit.args[0] if limit else 1,
        may_refuse=limit.kwargs.get("may_refuse") if limit else None,
        needs=sorted(needs) or None,
        **cell.kwargs if (cell := item.get_closest_marker("cell")) else {},
    )


class _Collector:
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.items = session.items


def current(suite: str = "core") -> Manifest:
    collector, said = _Collector(), io.StringIO()
    # Without the conftest, no device is opened and no profile narrows the checks.
    arguments = [str(path) for path in FOLDER.glob(f"{suite}/test_*.py")]
    arguments += ["-c", str(FOLDER / "pytest.ini"), "--noconftest", "--collect-only"]
    alone = {"PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with mock.patch.dict(os.environ, alone), redirect_stdout(said):
        code = pytest.main([*arguments, "-qq", "-p", "no:cacheprovider"], plugins=[collector])
    if code != pytest.ExitCode.OK:
        raise CommandError(f"the checks do not load: {said.getvalue()[-500:]}")
    allowed = allowances.current(suite)
    described = BUILT_IN | emulator.PERSONALITIES
    return Manifest(
        specification=specification.VERSION,
        limits=allowances.fingerprint(allowed),
        most_waived_checks=specification.MOST_WAIVED_CHECKS,
        longest_waiver_days=specification.LONGEST_WAIVER_DAYS,
        guaranteed={
            name: [*each.guaranteed] for name, each in described.items() if each.guaranteed
        },
        allowances=allowed,
        requirements={n: each.level.value for n, each in specification.of_suite(suite).items()},
        checks=sorted(map(_entry, collector.items), key=lambda entry: entry.id),
    )


def _parts(known: Manifest) -> dict[str, object]:
    whole = {f"its {name}": value for name, value in files.plain(known).items()}
    del whole["its checks"], whole["its allowances"]
    allowed = {f"the limits of {each.case}": each.values for each in known.allowances}
    return {entry.id: entry for entry in known.checks} | allowed | whole


def differences(stored: Manifest, found: Manifest) -> list[str]:
    before, now = _parts(stored), _parts(found)
    return [name for name in before | now if before.get(name) != now.get(name)]
