"""Samples the calls of compiled regions, as those of ops are sampled."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from greenproof.capture.dispatch import without_modes
from greenproof.limits.registry import NoLimit
from greenproof.limits.schema import tensors_in
from greenproof.records.shadows import Origin
from greenproof.shadow.ledger import Ledger
from greenproof.shadow.regions.compilers import Boxed, Region
from greenproof.shadow.regions.judging import Sample
from greenproof.shadow.sampling import Histories, History, signature
from greenproof.support import signals


def _reason(error: Exception) -> str:
    signals.pass_on(error)
    if isinstance(error, NoLimit):
        return str(error)
    return f"it could not be recorded ({type(error).__name__}: {error})"


class RegionWatcher:
    def __init__(
        self,
        ledger: Ledger,
        lock: threading.RLock,
        obstacle: Callable[[list[torch.Tensor]], str | None],
        report: Callable[[], None],
    ) -> None:
        """`obstacle` says why a call with these operands cannot be judged now, if it cannot."""
        self._ledger, self._lock, self._obstacle, self._report = ledger, lock, obstacle, report
        self._histories = Histories()

    def run(self, region: Region, compiled: Boxed, args: list[Any]) -> Any:
        key, ledger = (region, signature(args)), self._ledger
        history = self._histories.get(key) or self._histories.add(key, History(region.name))
        is_due = history.calls.take() or ledger.record.every_call or history.is_worth_another_try()
        if reason := self._obstacle(tensors_in(args)):
            ledger.skip(region.name, reason)
        elif is_due:
            return self._sample(region, compiled, args, history)
        else:
            ledger.leave_out(history)
        return compiled(args)

    def _sample(self, region: Region, compiled: Boxed, args: list[Any], history: History) -> Any:
        try:
            sample = Sample(region, args, self._ledger.recorder)
        except Exception as error:
            self._ledger.give_up(history, _reason(error))
            return compiled(args)
        result = sample.run(compiled, args)
        with self._lock, without_modes(), torch.no_grad(), torch._C._DisableAutocast():
            try:
                found = sample.judgement()
            except Exception as error:
                self._ledger.give_up(history, _reason(error))
            else:
                origin = Origin(region.source, backward=region.is_backward)
                self._ledger.enter_function(history, found, origin, region.backend)
        self._report()
        return result
