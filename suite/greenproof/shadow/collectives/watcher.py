"""Samples a program's collectives, and reads each result before the program can change it."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, distributed

from greenproof.capture import copies
from greenproof.capture.call import Call, type_name
from greenproof.capture.dispatch import proceed, without_modes
from greenproof.capture.recording import Recording
from greenproof.judge import POLICIES, Judgement, judge
from greenproof.limits.registry import NoLimit
from greenproof.limits.schema import tensors_in
from greenproof.records.shadows import Origin, Rank
from greenproof.shadow.collectives import plans
from greenproof.shadow.collectives.exchange import Exchange, Unanswered
from greenproof.shadow.collectives.plans import Plan
from greenproof.shadow.ledger import Ledger, why_not
from greenproof.shadow.sampling import Backoff, Histories, History
from greenproof.shadow.unseen import before_each_call
from greenproof.support import signals

aten = torch.ops.aten
_MOST_RANKS = 256  # each reads a sample from every other
_LINGER = 5  # seconds, since the store may end with rank 0's group
_REDUCTIONS: dict[str, Callable[[Tensor], Call]] = {
    "SUM": lambda x: Call(aten.sum.dim_IntList, (x, [0]), {"dtype": x.dtype}),
    "AVG": lambda x: Call(aten.mean.dim, (x, [0])),
    "PRODUCT": lambda x: Call(aten.prod.dim_int, (x, 0), {"dtype": x.dtype}),
    "MIN": lambda x: Call(aten.amin.default, (x, [0])),
    "MAX": lambda x: Call(aten.amax.default, (x, [0])),
    "": lambda x: Call(aten.clone.default, (x[0],)),
}
# By group. They outlive a shadow, so that no later one meets the keys of an earlier.
_counts: Counter[str] = Counter()


@dataclass(eq=False)
class _Pending:
    call: Call
    plan: Plan
    exchange: Exchange
    reduction: str
    history: History
    origin: Origin
    untouched: list[Tensor]  # samples of the inputs that it may only read
    work: Any = None
    results: dict[range, list[Tensor]] | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def writes_to(self, tensors: list[Tensor]) -> bool:
        outputs = tensors_in(self.call.args[0])
        return any(copies.overlap(x, y) for x in tensors for y in outputs)

    def is_due(self, touched: list[Tensor]) -> bool:
        """A program that touches a result has waited for it, so waiting again changes nothing."""
        has_ended = self.results is not None or self.work is None or self.work.is_completed()
        return has_ended or self.writes_to(touched)

    def read_results(self, *_: object) -> None:
        with self._lock, without_modes():
            if self.results is None and not any(map(copies.is_freed, self.call.tensors)):
                exchange = self.exchange
                now = plans.of(self.call.op._opname, self.call.named, exchange.rank, exchange.ranks)
                self.results = {ranks: exchange.sample(y) for ranks, y in now.received.items()}

    def wait(self) -> None:
        if self.work:
            self.work.wait()
        self.read_results()

    def judgements(self) -> Iterator[Judgement]:
        self.wait()
        if self.results is None:
            raise NoLimit("its memory was freed before it could be read")
        if self.reduction not in _REDUCTIONS:
            raise NoLimit(f"no formula for ReduceOp.{self.reduction}")
        for sources, results in self.results.items():
            given = [self.exchange.fetch(source, self.plan, results) for source in sources]
            for y, whole, *inputs in zip(results, self.plan.received[sources], *given, strict=True):
                call = _REDUCTIONS[self.reduction](torch.stack(inputs))
                way = f"{self.reduction} of {len(sources)} ranks" if self.reduction else ""
                call.label = f"{self.plan.name}({type_name(y.dtype)}[{whole.numel()}], "
                call.label += f"{way or f'from rank {sources[0]}'})"
                yield _judged(call, y, whole)
        inputs = _read_only(self.call, self.plan)
        for x, before, after in zip(
            inputs, self.untouched, self.exchange.sample(inputs), strict=True
        ):
            call = Call(aten.clone.default, (before,))
            call.label = f"{self.plan.name}({type_name(x.dtype)}[{x.numel()}]), in its own input"
            yield _judged(call, after, x)


def _judged(call: Call, sample: Tensor, whole: Tensor) -> Judgement:
    found = judge(Recording(call, [sample]), POLICIES["collective"])
    return replace(found, is_sampled=len(sample) < whole.numel())


def _read_only(call: Call, plan: Plan) -> list[Tensor]:
    """None of an asynchronous call: the program may change them before its end is noticed."""
    if call.named.get("async_op", True):
        return []
    outputs, inputs = map(tensors_in, call.args[:2])
    if plan.name == "broadcast" and plan.sent:
        return outputs
    return [x for x in inputs if not any(copies.overlap(x, y) for y in outputs)]


def _history(plan: Plan) -> History:
    """At this rate a blank result cannot hasten the next sample, as it would on some ranks only."""
    return History(plan.name, calls=Backoff(2, 4))


def _reduction(call: Call) -> str:
    given = call.named.get("reduce_op")
    return "" if given is None else distributed.ReduceOp.RedOpType(given.op()).name


class Collectives:
    def __init__(
        self,
        ledger: Ledger,
        lock: threading.RLock,
        obstacle: Callable[[list[Tensor]], str | None],
        origin: Callable[[], Origin],
    ) -> None:
        self._ledger, self._lock, self._obstacle, self._origin = ledger, lock, obstacle, origin
        self._histories = Histories()
        self._layouts: set[object] = set()  # of this rank, in the calls that were sampled
        self.pending: list[_Pending] = []
        self._latest: deque[Exchange] = deque(maxlen=16)
        self._lonely: set[str] = set()  # the groups in which a rank has not answered

    def _prepare(self, call: Call) -> _Pending | None:
        """Every rank must choose the same calls, so the choice rests on nothing of its own."""
        group = distributed.ProcessGroup.unbox(call.named["process_group"])
        _counts[group.group_name] += 1
        if reason := self._obstacle(call.tensors):
            raise NoLimit(reason)
        if group.size() > _MOST_RANKS:
            raise NoLimit(f"its group has over {_MOST_RANKS} ranks")
        plan = plans.of(call.op._opname, call.named, group.rank(), group.size())
        reduction = _reduction(call)
        form = call.tensors[0].dtype, plan.size
        key = group.group_name, id(call.op), reduction, call.named.get("root_rank"), form
        history = self._histories.get(key) or self._histories.add(key, _history(plan))
        has_results = bool(plan.received or _read_only(call, plan))
        strided = tuple((x.shape, x.stride()) for x in call.tensors if not x.is_contiguous())
        layout = key, strided
        if not (history.calls.take() or self._ledger.record.every_call):
            if layout not in self._layouts and strided:
                raise NoLimit("it has a new layout, which the other ranks cannot know: use --all")
            if has_results:
                self._ledger.leave_out(history)
            return None
        self._layouts.add(layout)
        if group.group_name in self._lonely:
            self._ledger.give_up(history, "another rank is not shadowed in the same way")
            return None
        number, store = _counts[group.group_name], group.get_group_store()
        exchange = Exchange(store, number, plan.name, group.rank(), group.size())
        exchange.publish(plan)
        self._latest.append(exchange)
        if has_results:  # or repeats that come before its result would count as skipped
            history.was_judged = bool(self._ledger.op(plan.name))
        untouched = exchange.sample(_read_only(call, plan))
        return _Pending(call, plan, exchange, reduction, history, self._origin(), untouched)

    def run(self, call: Call) -> Any:
        self.note_rank()
        try:
            with self._lock, without_modes():
                pending = self._prepare(call)
        except Exception as error:
            self._ledger.skip(call.name, why_not(error))
            return proceed(call)
        result = proceed(call)
        if pending and (pending.plan.received or pending.untouched):
            boxed = result[-1] if isinstance(result, tuple) else result
            with signals.suppress(Exception):  # a collective that has ended may give none
                pending.work = distributed.Work.unbox(boxed)
                # A hook may change the result in the backend's thread, where no op is seen.
                if call.named.get("async_op", True) and call.tensors[0].is_cpu:
                    pending.work.get_future().add_done_callback(pending.read_results)
        if pending:
            self.pending.append(pending)
            self.settle([] if call.named.get("async_op", True) else call.tensors)
        return result

    def _enter(self, pending: _Pending) -> None:
        is_lonely = False
        try:
            found = [*pending.judgements()]
            judged = [each for each in found if each.status != "unjudged"]
            gaps = [each for each in found if not each.was_compared]
            if gaps and all(each.status != "wrong" for each in judged):
                judged = gaps
            if worst := max(judged or found, key=lambda each: each.rank, default=None):
                worst.is_sampled = any(each.is_sampled for each in found)
                self._ledger.enter_function(pending.history, worst, pending.origin)
                self._ledger.suspects.pop(pending.plan.name, None)  # one process cannot repeat it
        except Exception as error:
            self._ledger.give_up(pending.history, why_not(error))
            if is_lonely := isinstance(error, Unanswered):
                group = distributed.ProcessGroup.unbox(pending.call.named["process_group"])
                self._lonely.add(group.group_name)
        with signals.suppress(Exception):  # the store may have ended with a rank
            pending.exchange.close(pending.plan, withdraw=is_lonely)

    def may_be_writing_to(self, tensors: list[Tensor]) -> bool:
        return any(each.writes_to(tensors) for each in self.pending)

    def settle(self, touched: list[Tensor]) -> None:
        """Judges those whose results are there, or are about to be used."""
        with without_modes():
            due = [each for each in [*self.pending] if each.is_due(touched)]
        for each in due:  # without the lock, as another rank may be waiting for another thread
            with signals.suppress(Exception):  # which comes again below
                each.wait()
        with self._lock, without_modes():
            for each in (each for each in due if each in self.pending):
                self.pending.remove(each)
                self._enter(each)

    def note_rank(self) -> None:
        record = self._ledger.record
        is_in_a_job = distributed.is_available() and distributed.is_initialized()
        if is_in_a_job and not record.rank and distributed.get_world_size() > 1:
            record.rank = Rank(distributed.get_rank(), distributed.get_world_size())

    def _leave(self, group: object = None) -> None:
        """Waits for no collective, since its other ranks may have died."""
        self.note_rank()
        self.settle([])
        if group not in (None, distributed.group.WORLD):
            return
        while self.pending:
            self._ledger.give_up(self.pending.pop().history, "the program never used its result")
        with signals.suppress(Exception):
            rank = self._ledger.record.rank
            if rank and not rank.index and not self._lonely:
                all(each.wait_for_readers(_LINGER) for each in self._latest)
        self._latest.clear()

    def _before_destroying(self, group: object = None) -> None:
        self._leave(group)
        if group in (None, distributed.group.WORLD):  # the next groups get the same names
            for table in _counts, self._histories, self._layouts, self._lonely:
                table.clear()

    @contextmanager
    def watching(self) -> Iterator[None]:
        if not distributed.is_available():
            yield
            return
        with ExitStack() as undo:
            for module in distributed, distributed.distributed_c10d:
                hook = before_each_call(module, "destroy_process_group", self._before_destroying)
                undo.enter_context(hook)
            yield
            self._leave()
