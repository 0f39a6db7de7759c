"""Samples the calls of compiled regions, as those of ops are sampled."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from greenproof.capture.dispatch import without_modes
from greenproof.limits.schema import tensors_in
from greenproof.records.shadows import Origin
from greenproof.shadow import nonfinite
from greenproof.shadow.backward_passes import BackwardPasses
from greenproof.shadow.ledger import Ledger, why_not
from greenproof.shadow.regions.compilers import Boxed, Region
from greenproof.shadow.regions.judging import Sample
from greenproof.shadow.regions.sources import WORDS, Source
from greenproof.shadow.sampling import Histories, History, signature
from greenproof.support import signals


class RegionWatcher:
    def __init__(
        self,
        ledger: Ledger,
        lock: threading.RLock,
        obstacle: Callable[[list[torch.Tensor]], str | None],
        report: Callable[[], None],
        backward_passes: BackwardPasses,
    ) -> None:
        """`obstacle` says why a call with these operands cannot be judged now, if it cannot."""
        self._ledger, self._lock, self._obstacle, self._report = ledger, lock, obstacle, report
        self._histories, self._backward_passes = Histories(), backward_passes
        self._calls = 0  # of AOTAutograd's graphs

    def run(self, region: Region, compiled: Boxed, args: list[Any]) -> Any:
        key, ledger = (region, signature(args)), self._ledger
        history = self._histories.get(key) or self._histories.add(key, History(region.name))
        self._backward_passes.compiled_calls += 1
        if region.is_a_source:
            is_due = history.calls.take() or ledger.record.every_call
            is_due = is_due and not (history.is_hopeless or self._obstacle(tensors_in(args)))
            return self._check_source(region, compiled, args, history) if is_due else compiled(args)
        self._calls += 1
        is_due = history.calls.take() or ledger.record.every_call or history.is_worth_another_try()
        if reason := self._obstacle(tensors_in(args)):
            ledger.skip(region.name, reason)
        elif is_due:
            return self._sample(region, compiled, args, history)
        else:
            return self._repeat(region, compiled, args, history)
        return compiled(args)

    def _repeat(self, region: Region, compiled: Boxed, args: list[Any], history: History) -> Any:
        """It is judged after all if it makes NaN or an infinity.

        A backward pass may reuse the memory of any input, and so its next call is judged instead.
        """
        inputs, earlier = [] if region.is_backward else [*args], {}
        written = [args[position] for position in region.written]
        with without_modes(), torch.no_grad(), signals.suppress(RuntimeError):  # no memory for it
            earlier = {id(x): x.clone() for x in written if inputs}
        result, sample = compiled(args), None
        try:
            with without_modes(), torch.no_grad():
                made = nonfinite.kinds_among([*tensors_in(result), *written])
            if made and history.nonfinite[made].take():
                if region.is_backward or (written and not earlier):
                    history.calls.due = 0
                else:
                    sample = Sample(region, inputs, self._ledger.recorder, earlier)
        except Exception as error:
            self._ledger.give_up(history, why_not(error))
            return result
        if sample:
            sample.adopt(result)
            self._enter(sample, history)
        else:
            self._ledger.leave_out(history)
        return result

    def _sample(self, region: Region, compiled: Boxed, args: list[Any], history: History) -> Any:
        try:
            sample = Sample(region, args, self._ledger.recorder)
        except Exception as error:
            self._ledger.give_up(history, why_not(error))
            return compiled(args)
        result = sample.run(compiled, args)
        self._enter(sample, history)
        return result

    def _enter(self, sample: Sample, history: History) -> None:
        region = sample.region
        with self._lock, without_modes(), torch.no_grad(), torch._C._DisableAutocast():
            try:
                found = sample.judgement()
            except Exception as error:
                self._ledger.give_up(history, why_not(error))
            else:
                origin = Origin(region.source, backward=region.is_backward)
                self._ledger.enter_function(history, found, origin, region.backend)
        self._report()

    def _check_source(
        self, region: Region, compiled: Boxed, args: list[Any], history: History
    ) -> Any:
        """Only a fault is entered, and only if the region's own graphs have not shown it."""
        ledger, calls, source, is_judged = self._ledger, self._calls, None, False
        with self._lock, without_modes(), signals.suppress(Exception):
            source = Source(region, args, ledger.recorder)
        result, origin = compiled(args), Origin(region.source)
        if source and not ledger.is_wrong(region.name):
            with self._lock, without_modes(), torch.no_grad(), signals.suppress(Exception):
                if found := source.fault(result):
                    ledger.enter_function(history, found, origin)
                is_judged = True
        if source and is_judged and not ledger.is_wrong(region.name) and source.has_plain_gradients:
            self._backward_passes.watch(
                History(f"{region.name}, backward"),
                source.before,
                source.tensors,
                tensors_in(result),
                Origin(region.source, backward=True),
                WORDS,
            )
        if region.has_parts and self._calls == calls and not is_judged:
            ledger.skip(region.name, "its backend ran other code than it had compiled")
        history.is_hopeless = not source
        self._report()
        return result
