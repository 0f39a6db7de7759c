"""Runs a greenproof command in an image, and explains an engine that refuses to."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from greenproof.containers import entry, flags
from greenproof.containers.engine import Engine
from greenproof.containers.matrix import Target
from greenproof.containers.relay import relay
from greenproof.records import run_folder
from greenproof.records.baseline import require_apart
from greenproof.support.errors import CommandError, Exit

_ENGINE_FAILED = (125, 126, 127)
_KILLED = 137
_NO_TOOLKIT = re.compile(r"could not select device driver|\bCDI\b|nvidia-container|nvidia\.com/gpu")
_TOOLKIT_SET_UP = {
    "docker": "nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker",
    "podman": "nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml",
}


def command(
    engine: Engine,
    target: Target,
    words: list[str],
    *,
    tag: str,
    out: Path,
    waivers: Path | None,
    digests: Path | None,
    baseline: Path | None,
    extra_flags: Sequence[str],
    has_device: bool,
) -> list[str]:
    """Without `has_device`, the flags are those that a host with the device would get."""
    device = flags.as_listed(target, engine.kind)
    device += ["--network=none"] if target.network == "none" else []
    if has_device:
        device = flags.for_this_host(target, engine.kind, engine.rootless)
    mounts = [flags.mount(out.resolve(), entry.RESULTS.as_posix())]
    words = entry.with_device(entry.with_command(words), target.devices[0])
    if waivers:
        if not waivers.is_file():
            raise CommandError(f"there is no file {waivers}. Correct --waivers.")
        mounts.append(flags.mount(waivers.resolve(), "/waivers.toml", "readonly"))
        words = [*words, "--waivers", "/waivers.toml"]
    if baseline:
        if not baseline.exists():
            raise CommandError(f"there is no {baseline}. Correct --baseline.")
        require_apart(baseline, out)
        mounts.append(flags.mount(baseline.resolve(), "/baseline", "readonly"))
        words = [*words, "--baseline", "/baseline"]
    if digests:
        mounts.append(flags.mount(digests.resolve(), "/digests"))
        words = [*words, "--digests", "/digests"]
    return [
        *(engine.program, "run", "--rm", "--pull=never"),
        *flags.CONFINED,
        *engine.as_caller(),
        *mounts,
        *device,
        *flags.variables(target),
        *extra_flags,
        tag,
        *words,
    ]


def run(engine: Engine, words: list[str], mounted: Sequence[Path]) -> int:
    with ExitStack() as stack:
        for folder in mounted:  # or an engine would make it, in root's name
            stack.enter_context(run_folder.writable(folder))
        code, complaint = relay(words)
    if code in _ENGINE_FAILED and _NO_TOOLKIT.search(complaint):
        raise CommandError(
            f"{engine.program} cannot pass the GPU in. Install the NVIDIA Container Toolkit, and "
            f"then run: sudo {_TOOLKIT_SET_UP[engine.kind]}",
            Exit.UNAVAILABLE,
        )
    if code in _ENGINE_FAILED:
        raise CommandError(
            f"{engine.program} could not start the container; its reason is above. --dry-run "
            "shows the command, and --run-flag adds to it."
        )
    if code == _KILLED:
        raise CommandError(
            "the container was killed, perhaps for want of memory. Give the engine more.",
            Exit.INCOMPLETE,
        )
    return code
