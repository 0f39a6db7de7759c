"""Other commits' greenfit, unpacked so that today's benchmarks can time it."""

import io
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from greenproof.records import provenance
from greenproof.support.errors import CommandError

MOST_COMMITS = 200


def require_checkout(purpose: str) -> None:
    if provenance.git("rev-parse", "HEAD") is None:
        raise CommandError(
            f"{purpose} needs git and a clone of greenproof. Run it from one, installed with "
            "`pip install -e .`; `greenproof compare` sets two stored timings side by side."
        )


def _unknown(name: str) -> CommandError:
    return CommandError(
        f"git finds no commit for {name!r}. Check the name; a shallow clone needs "
        "`git fetch --unshallow` first."
    )


def resolve(name: str) -> str:
    if commit := provenance.git("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}"):
        return commit
    raise _unknown(name)


def in_range(span: str) -> list[str]:
    """`A..B` as git reads it, the oldest first, or a single commit."""
    if ".." not in span:
        return [resolve(span)]
    listed = provenance.git("rev-list", "--first-parent", "--reverse", "--end-of-options", span)
    if not listed:
        raise _unknown(span)
    if len(found := listed.split()) > MOST_COMMITS:
        raise CommandError(f"{span} has more than {MOST_COMMITS} commits. Time a shorter range.")
    return found


@contextmanager
def unpacked(commit: str) -> Iterator[Path]:
    """A folder that holds the commit's `greenfit` package."""
    done = provenance.run_git("archive", "--format=zip", commit, "reference")
    if done.code:
        raise CommandError(f"commit {commit[:8]} has no reference/ folder. Name a later one.")
    with tempfile.TemporaryDirectory() as scratch:
        zipfile.ZipFile(io.BytesIO(done.output)).extractall(scratch)
        devices = Path(scratch, "reference/greenfit/devices")
        # The suite opens a device through today's descriptions, and older ones lack parts.
        if not (devices / "refusals.py").is_file():
            own = provenance.CHECKOUT / "reference/greenfit/devices"
            shutil.copytree(own, devices, dirs_exist_ok=True)
        yield Path(scratch, "reference")
