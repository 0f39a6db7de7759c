"""Finds a container engine that works."""

import os
import shutil
from dataclasses import dataclass

from greenproof.support import processes
from greenproof.support.errors import CommandError

NAMES = ("docker", "podman")
_TIMEOUT = 60


@dataclass(frozen=True)
class Engine:
    program: str
    kind: str  # the `docker` program may be Podman in disguise
    rootless: bool = False

    def ask(self, *words: str) -> str:
        """Its answer, or a CommandError that holds its complaint."""
        done = processes.run([self.program, *words], timeout=_TIMEOUT)
        if done.code:
            complaint = done.errors.decode(errors="replace").strip().partition("\n")[0]
            raise CommandError(f"{self.program} says {complaint!r:.300}")
        return done.text

    def accepts(self, *words: str) -> bool:
        try:
            self.ask(*words)
        except CommandError:
            return False
        return True

    def as_caller(self) -> list[str]:
        """Flags under which the files that a container writes belong to the calling user."""
        if not hasattr(os, "getuid"):
            return []
        if self.rootless and self.kind == "docker":  # whose root is the caller
            return ["--user=0:0"]
        return [
            f"--user={os.getuid()}:{os.getgid()}",
            *(["--userns=keep-id"] if self.rootless else []),
        ]


def _open(program: str) -> Engine:
    if not shutil.which(program):
        raise CommandError(f"{program} is not installed")
    ask = Engine(program, program).ask
    if "podman" in ask("--version").lower():
        rootless = ask("info", "--format={{.Host.Security.Rootless}}").strip() == "true"
        return Engine(program, "podman", rootless)
    # Some clients print a format's fields as empty, and succeed, with no daemon behind them.
    ask("version")
    return Engine(program, "docker", "rootless" in ask("info", "--format={{.SecurityOptions}}"))


def find(requested: str | None) -> Engine:
    complaints = []
    for program in [requested] if requested else NAMES:
        try:
            return _open(program)
        except CommandError as error:
            complaints.append(str(error))
    raise CommandError(
        f"no container engine works: {'; '.join(complaints)}. Install Docker or Podman. If Docker "
        "is there, start its daemon and join the group docker. Without --container, a "
        "conformance session needs no engine."
    )
