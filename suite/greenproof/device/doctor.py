"""`greenproof doctor`. It works in a subprocess, because importing torch may crash."""

import json
import os
from collections.abc import Iterator
from importlib.metadata import entry_points
from typing import Any

from greenproof.support import processes
from greenproof.support.errors import CommandError
from greenproof.support.text import as_lines

_TIMEOUT = 120


def _attempt(imports: list[str], **variables: str) -> dict[str, Any] | str:
    """The child's findings, or why it has none."""
    command = processes.python("greenproof.device.doctor_worker", *imports)
    try:
        done = processes.run(command, timeout=_TIMEOUT, variables=os.environ | variables)
    except processes.TimedOut:
        return f"no answer within {_TIMEOUT} s"
    for line in done.output.splitlines():
        if line.startswith((b'{"problems"', b'{"usage"')):
            findings: dict[str, Any] = json.loads(line)
            return findings
    return done.last_error


def examine(imports: list[str]) -> dict[str, Any]:
    findings = _attempt(imports)
    if isinstance(findings, str):
        findings = _without_plug_ins(findings)
    if "usage" in findings:
        raise CommandError(findings["usage"])
    return {"schema": 1} | findings


def _without_plug_ins(failure: str) -> dict[str, Any]:
    findings = _attempt([], TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    if isinstance(findings, str):
        problem = f"torch does not work here ({failure}). Reinstall torch 2.5 or newer, and NumPy."
        return {"problems": [problem], "devices": {}, "orders": {}}
    plug_ins = ", ".join(entry.module for entry in entry_points(group="torch.backends"))
    findings["problems"].append(
        f"a plug-in breaks `import torch` or its first use ({failure}). Installed plug-ins: "
        f"{plug_ins or 'none but those given to --import'}. Repair or uninstall it, or set "
        "TORCH_DEVICE_BACKEND_AUTOLOAD=0, as was done for this examination."
    )
    return findings


def _pairs(values: dict[str, Any]) -> str:
    return ", ".join(
        f"{key} {value / 1e9:.1f} GB" if key.endswith("memory") else f"{key}={value}"
        for key, value in values.items()
        if value is not None
    )


def _device_lines(name: str, device: dict[str, Any]) -> Iterator[str]:
    if not device["usable"]:
        yield f"{name}: not usable: {device['reason']}."
        yield f"  fix: {device['fix']}."
        return
    can = dict(device["capabilities"])
    linear_algebra = can.pop("linear_algebra")
    yield f"{name}: usable: {device['count']} x {device['name']}"
    for heading, values in (
        ("facts", device["facts"]),
        ("capabilities", can),
        ("linear algebra", linear_algebra),
        ("backend", device["backend"]),
    ):
        if text := _pairs(values):
            yield f"  {heading}: {text}"
    yield from (f"  quirk: {reason}" for reason in device["quirks"].values())
    yield from (f"  caution: {caution}" for caution in device["cautions"])


def _lines(examination: dict[str, Any]) -> Iterator[str]:
    yield from (f"PROBLEM: {problem}" for problem in examination["problems"])
    if not (environment := examination.get("environment")):
        return
    yield "torch {torch}, Python {python}, NumPy {numpy}, {system}".format_map(environment)
    yield ""
    by_usability = sorted(examination["devices"].items(), key=lambda item: not item[1]["usable"])
    for name, device in by_usability:
        yield from _device_lines(name, device)
    yield ""
    yield f"Choice under each order: {_pairs(examination['orders'])}"
    yield f"Variables that change numerics: {_pairs(environment['variables']) or 'none set'}"
    yield f"Variables that hide devices: {_pairs(examination['visibility']) or 'none set'}"


def render(examination: dict[str, Any]) -> str:
    return as_lines(_lines(examination))
