"""Draws up the manifest of the current specification from the checks themselves. Needs torch."""

import io
import os
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

from greenproof import conformance, files, limits, specification
from greenproof.conformance.identifiers import check_id, requirement_of
from greenproof.errors import CommandError
from greenproof.manifest import Entry, Manifest, fingerprints
from greenproof.primitives.call import base_name

_CHECKS = Path(conformance.__file__).parent
_CHOLESKY = ["cholesky_ex", "solve_triangular"]
_TYPES = ("float8", "float16", "bfloat16", "float64")

# By the start of a check's id. Any other check measures a share of an error bound, with limit 1.
_LIMITS = {
    "copies.": None,
    "ops.cholesky_refuses": None,
    "ops.claims": None,
    "solvers.failure_is_flagged": None,
    "precision.settings_are_restored": None,
    "precision.": 0,
    "recovery.": None,
    "residency.no_host_fallback": None,
    "residency.transfers": max(limits.READS_PER_EPOCH, limits.UPLOADS_PER_EPOCH),
    "residency.waits": limits.READS_PER_EPOCH + limits.UPLOADS_PER_EPOCH,
    "residency.": 0,
    "identity.repeated_solves": 0,
    "identity.": None,
}
# Likewise. `submission.excuses.lacks` says what each word means.
_NEEDS = {
    "ops.cholesky_refuses": ["cholesky_ex"],
    "solvers.accuracy[device": _CHOLESKY,
    "solvers.failure_is_flagged[device": _CHOLESKY,
    "precision.settings_are_restored[fp32_precision": ["fp32_precision"],
    "residency.mps_branch": _CHOLESKY,
    "residency.no_host_fallback": ["fallback-reports"],
    "residency.transfers_in_mixed_precision": ["accelerator", "float16"],
    "residency.waits": ["sync-debug-mode"],
    "residency.": ["accelerator"],
    "identity.committed_digests": ["digests"],
}


def _by_start(table: dict[str, Any], name: str, default: Any) -> Any:
    return next((value for start, value in table.items() if name.startswith(start)), default)


def _needs(name: str, parameters: dict[str, Any]) -> list[str]:
    needs = list(_by_start(_NEEDS, name, []))
    if row := parameters.get("row"):
        needs += sorted(row.traits & {"host", "whole-linear"})
        if "optional" in row.traits or base_name(row.op) == "_fused_adamw":
            needs.append(base_name(row.op).removeprefix("linalg_").lstrip("_"))
    if parameters.get("name") in _TYPES:
        needs.append(parameters["name"])
    if parameters.get("branch") in _TYPES:
        needs += [parameters["branch"], "half"]
    return needs


def _entry(item: pytest.Item) -> Entry:
    name = check_id(item)
    return Entry(
        name,
        requirement_of(item),
        full=bool(item.get_closest_marker("full")) or None,
        limit=_by_start(_LIMITS, name, 1),
        may_refuse=name.startswith("solvers.accuracy") or None,
        needs=_needs(name, item.callspec.params if hasattr(item, "callspec") else {}) or None,
    )


class _Collector:
    items: list[pytest.Item]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.items = session.items


def current() -> Manifest:
    collector, said = _Collector(), io.StringIO()
    # Without the conftest, no device is opened and no profile narrows the checks.
    arguments = [str(_CHECKS), "-c", str(_CHECKS / "pytest.ini"), "--noconftest", "--collect-only"]
    alone = {"PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with mock.patch.dict(os.environ, alone), redirect_stdout(said):
        code = pytest.main([*arguments, "-qq", "-p", "no:cacheprovider"], plugins=[collector])
    if code != pytest.ExitCode.OK:
        raise CommandError(f"the checks do not load: {said.getvalue()[-500:]}")
    return Manifest(
        specification=specification.VERSION,
        limits=fingerprints.limits(),
        requirements={n: each.level.value for n, each in specification.REQUIREMENTS.items()},
        checks=sorted(map(_entry, collector.items), key=lambda entry: entry.id),
    )


def differences(stored: Manifest, found: Manifest) -> list[str]:
    before, now = ({entry.id: files.plain(entry) for entry in m.checks} for m in (stored, found))
    changed = [name for name in before | now if before.get(name) != now.get(name)]
    changed += ["the limit formulas"] * (stored.limits != found.limits)
    return changed + ["the requirements' levels"] * (stored.requirements != found.requirements)
