"""The process that is timed. It does what a `Timer` asks, one request at a time."""

import faulthandler
import gc
import importlib.metadata
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from greenproof.support import files
from greenproof.support.channel import Channel
from greenproof.support.errors import CommandError, require_torch
from greenproof.support.settings import Settings


def definition(name: str) -> Callable[..., Any]:
    """The function behind a name in a plan."""
    from greenproof.benchmarks import fits, peer, tracking, workloads

    function, *argument = name.split(":")
    homes = workloads, fits, peer, tracking
    home = next(module for module in homes if hasattr(module, function))
    return partial(getattr(home, function), *argument)


class Bench:
    def __init__(self) -> None:
        require_torch()
        from greenproof.device import under_test
        from greenproof.subjects.loading import load_subject

        self.settings = Settings.from_environment()
        self.dut = under_test.open_dut(self.settings)
        load_subject(self.settings.subject)
        self.works: dict[str, Any] = {}
        gc.freeze()  # or a full collection, which walks all of torch, lands in someone's time

    def describe(self) -> dict[str, object]:
        import greenfit
        from greenproof.device import environment

        found: dict[str, object] = {
            "device": files.plain(self.dut.description()),
            "environment": environment.describe(self.dut.vendor),
            "factorisation": self.dut.can.linear_algebra["cholesky_ex"],
            "notice": self.dut.notice,
            "greenfit": greenfit.__file__,
        }
        if self.settings.subject == "igl":
            found["peer"] = f"igl {importlib.metadata.version('intrinsic-green-learning')}"
        return found

    def forget(self) -> None:
        self.works.clear()

    def prepare(self, name: str, size: str, variant: str) -> bool:
        self.works[variant] = definition(name)(self.dut, size, variant)
        return self.works[variant] is not None

    def judge(self, variant: str) -> object:
        return self.works[variant].judge()._asdict()

    def time(self, variant: str, calls: int) -> float:
        from greenproof.benchmarks.workloads import timed

        work = self.works[variant]
        with work.within():
            return float(work.seconds()) if work.seconds else timed(work.run, self.dut, calls)

    def track(self, name: str, size: str, variant: str) -> object:
        return definition(name)(self.dut, size, variant)


def main() -> None:
    faulthandler.enable()
    channel, bench = Channel(), None
    for request in channel.requests():
        try:
            bench = bench or Bench()
            channel.send("answered", value=getattr(bench, request["do"])(*request["arguments"]))
        except CommandError as error:
            channel.send("refused", message=str(error), code=error.code)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            channel.send("raised", message=f"{type(error).__name__}: {first_line}")
    os._exit(0)  # a broken runtime may hang in its own teardown


if __name__ == "__main__":
    main()
