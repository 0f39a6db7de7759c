"""One pool's job, on its runner."""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path

from greenproof.containers import matrix, torch_builds
from greenproof.containers.relay import relay
from greenproof.fleet.pools import Pool, job_folder
from greenproof.records import provenance, receipt
from greenproof.records.baseline import require_apart
from greenproof.records.run_folder import folder_of
from greenproof.records.runs import Shard
from greenproof.support import processes
from greenproof.support.errors import MODEL_LIBRARIES, CommandError, Exit
from greenproof.support.settings import WITH_MODELS

_LONGEST_INSTALL = 3600  # seconds


@contextmanager
def _new_environment(pool: Pool) -> Iterator[str]:
    """A kept one might hold a build of torch that was picked for another driver."""
    assert pool.listed
    libraries = ["numpy", "pytest", *(MODEL_LIBRARIES if {*WITH_MODELS} & {*pool.suites} else ())]
    libraries += ["tomli"] if sys.version_info < (3, 11) else []
    installs = [*torch_builds.pip_commands(pool.listed.name), ["install", *libraries]]
    with tempfile.TemporaryDirectory(prefix="greenproof-", ignore_cleanup_errors=True) as folder:
        python = str(Path(folder, "bin", "python"))
        commands = [[sys.executable, "-m", "venv", folder]]
        commands += [[python, "-m", "pip", "--quiet", *words] for words in installs]
        if any(relay(command, _LONGEST_INSTALL)[0] for command in commands):
            raise CommandError(
                "torch was not installed; the reason is above. Give the pool a `python` that has "
                "it, or set TORCH_INDEX_URL.",
                Exit.UNAVAILABLE,
            )
        yield python


@contextmanager
def _greenproof(pool: Pool) -> Iterator[list[str]]:
    """The command line of this very greenproof, on the pool's torch."""
    if pool.image:
        yield processes.python("greenproof.containers", "run", pool.image)
    elif pool.python:
        yield [pool.python, *processes.python("greenproof")[1:]]
    else:
        with _new_environment(pool) as python:
            yield [python, *processes.python("greenproof")[1:]]


def _is_to_time(pool: Pool, shard: Shard | None) -> bool:
    return pool.timings != "none" and (not shard or shard.number == 1)


def _commands(pool: Pool, out: Path, shard: Shard | None, *, timed: bool) -> Iterator[list[str]]:
    """Never `auto`, which would pass on the CPU when the device is gone."""
    device = [f"--device={pool.device or pool.target}", *(f"--import={m}" for m in pool.imports)]
    for suite in pool.suites:
        options = [f"--suite={suite}", f"--profile={pool.profile}"]
        options += [f"--vendor={pool.target}"] if pool.target in matrix.load().targets else []
        options += [f"--waivers={pool.waivers}"] if pool.waivers else []
        options += [f"--timeout={pool.timeout}"] if pool.timeout else []
        if shard:
            options.append(f"--shard={shard}")
        elif pool.baseline:
            options.append(f"--baseline={folder_of(Path(pool.baseline), suite)}")
        yield ["run", *device, *options, f"--out={folder_of(out, suite)}"]
    if timed and _is_to_time(pool, shard):
        yield ["bench", *device, f"--{pool.timings}", f"--out={out}"]


def run(
    pool: Pool, out: Path, shards: Sequence[Shard | None], *, timed: bool, run_id: str = ""
) -> None:
    """Leaves the results in `out`. What they amount to is for the gate to say."""
    folders = [job_folder(out, shard) for shard in shards]
    if pool.baseline:
        for folder, suite in product([out, *folders], pool.suites):
            require_apart(folder_of(Path(pool.baseline), suite), folder_of(folder, suite))
    # What a job that was split otherwise, or a merge, has left there is outdated too.
    folders += [each.parent for each in out.glob(f"shard-*/{receipt.FILE}") if not any(shards)]
    folders += [out] * any((folder_of(out, suite) / "run.json").exists() for suite in pool.suites)
    to_time = [job_folder(out, shard) for shard in shards if timed and _is_to_time(pool, shard)]
    for folder in dict.fromkeys(folders):
        job = pool.name, run_id, pool.target, pool.suites
        receipt.write(folder, *job, is_timed=folder in to_time, started=provenance.now())
    os.environ.update((pool.listed.environment if pool.listed else {}) | dict(os.environ))
    with _greenproof(pool) as greenproof:
        for shard in shards:
            for words in _commands(pool, job_folder(out, shard), shard, timed=timed):
                relay([*greenproof, *words], passes_signals_up=True)
