"""The engine's flags that confine a container and pass a target's device into it."""

import csv
import io
import os
from collections.abc import Iterable
from pathlib import Path

from greenproof.containers.matrix import Target
from greenproof.support.errors import CommandError, Exit

SCRATCH = "--tmpfs=/tmp:exec,mode=1777"  # runtimes load the kernels that they compile there
CONFINED = (
    "--read-only",
    SCRATCH,
    "--cap-drop=ALL",
    "--security-opt=no-new-privileges",
    # SELinux would bar the devices and the mount, and relabelling would alter the user's files.
    "--security-opt=label=disable",
)
_ROOT = Path("/")


def mount(source: object, destination: object, *options: str) -> str:
    """The engines read this as CSV, so a path may hold commas, colons and quotes."""
    line = io.StringIO()
    csv.writer(line).writerow(["type=bind", f"src={source}", f"dst={destination}", *options])
    return "--mount=" + line.getvalue().removesuffix("\r\n")


def _device(target: Target, engine: str, nodes: Iterable[str], mounts: Iterable[str]) -> list[str]:
    return [
        *(target.podman_flags if engine == "podman" else target.docker_flags),
        *(f"--device={node}" for node in nodes),
        *(f"--volume={path}:{path}:ro" for path in mounts),
        *target.flags,
    ]


def as_listed(target: Target, engine: str) -> list[str]:
    """For people: with the first device where the matrix has a pattern."""
    nodes = (node.replace("[0-9]*", "0") for node in target.nodes)
    network = [f"--network={target.network}"] if target.network != "none" else []
    return [*_device(target, engine, nodes, target.mounts), *network]


def _nodes(pattern: str, target: Target) -> list[Path]:
    if found := sorted(_ROOT.glob(pattern.lstrip("/"))):
        return found
    raise CommandError(
        f"this host has no {pattern} to pass in. Install the driver for {target.label}.",
        Exit.UNAVAILABLE,
    )


def for_this_host(target: Target, engine: str, rootless: bool) -> list[str]:
    nodes = [node for pattern in target.nodes for node in _nodes(pattern, target)]
    # An engine would create a missing folder on the host.
    mounts = [path for path in target.mounts if (_ROOT / path.lstrip("/")).exists()]
    names = (f"/{node.relative_to(_ROOT)}" for node in nodes)
    # By number, since an image has other groups than its host, or the same under other numbers.
    owners = {path.stat().st_gid for node in nodes for path in (node, *node.glob("*"))} - {0}
    groups = ["keep-groups"] if nodes and rootless and engine == "podman" else sorted(owners)
    return [
        *_device(target, engine, names, mounts),
        *(f"--group-add={group}" for group in groups),
        f"--network={target.network}",
    ]


def variables(target: Target) -> list[str]:
    """Without these, a container would judge another device, or another mode, than was asked."""
    return [f"--env={name}" for name in target.variables if name in os.environ]
