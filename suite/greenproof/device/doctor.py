"""`greenproof doctor`. It works in a subprocess, because importing torch may crash."""

import json
import os
from collections.abc import Iterator
from importlib.metadata import entry_points
from typing import Any

from greenproof.support import processes
from greenproof.support.errors import CommandError
from greenproof.support.settings import Settings
from greenproof.support.text import as_lines, listed

_TIMEOUT = 120
_OPS_SHOWN = 12


def _attempt(
    words: list[str], program: str = "doctor_worker", **variables: str
) -> dict[str, Any] | str:
    """The child's findings, or why it has none."""
    command = processes.python(f"greenproof.device.{program}", *words)
    try:
        done = processes.run(command, timeout=_TIMEOUT, variables=os.environ | variables)
    except processes.TimedOut:
        return f"no answer within {_TIMEOUT} s"
    for line in done.output.splitlines():
        if line.startswith((b'{"problems"', b'{"usage"', b'{"ops"')):
            findings: dict[str, Any] = json.loads(line)
            return findings
    return done.last_error


def examine(imports: list[str]) -> dict[str, Any]:
    findings = _attempt(imports)
    if isinstance(findings, str):
        findings = _without_plug_ins(findings)
    if "usage" in findings:
        raise CommandError(findings["usage"])
    for name, device in findings["devices"].items():
        if device.get("plug_in"):  # torch's own backends are whole, and a run shows their gaps
            tried = _attempt([], "doctor_ops", **Settings(name, tuple(imports)).environment())
            device |= {"ops_fault": tried} if isinstance(tried, str) else tried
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


def _gaps(device: dict[str, Any]) -> Iterator[str]:
    if fault := device.get("ops_fault"):
        yield f"trying its ops ended the process: {fault}"
    for kind in ("wrong", "raising", "missing"):
        if names := device.get("ops", {}).get(kind):
            yield listed(f"{kind} ops", names, _OPS_SHOWN)
    if fault := device.get("backward_fault"):
        yield f"the backward pass of a linear layer does not work: {fault}"


def _device_lines(name: str, device: dict[str, Any]) -> Iterator[str]:
    if not device["usable"]:
        yield f"{name}: not usable: {device['reason']}."
        yield f"  fix: {device['fix']}."
        return
    can = dict(device["capabilities"])
    linear_algebra = can.pop("linear_algebra")
    gaps = list(_gaps(device))
    yield f"{name}: {'partly usable' if gaps else 'usable'}: {device['count']} x {device['name']}"
    if ops := device.get("ops"):
        share = f"{ops['right']} of the {ops['needed']}"
        yield f"  ops: {share} that the core suite needs are right on one small case"
    yield from (f"  {gap}" for gap in gaps)
    if gaps:
        yield f"  next: `greenproof run --device {name}`, with the same --import, ranks them."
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
