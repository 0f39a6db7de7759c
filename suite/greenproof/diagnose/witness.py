"""Of many judged calls, the one that is worth keeping for others to judge again."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from greenproof.capture import storage
from greenproof.capture.function import Function
from greenproof.capture.recording import Recording
from greenproof.judge import POLICIES, Judgement, judge
from greenproof.limits.schema import tensors_in
from greenproof.records import kept_calls
from greenproof.records.kept_calls import KeptCall
from greenproof.records.runs import UNBOUNDED
from greenproof.support import files, signals
from greenproof.support.statuses import SEVERITY

_SMALL, _SMALL_IF_WRONG = 2**17, 2**20  # bytes
MOST_ELEMENTS = 2**27  # of a tensor, which with strides of 0 takes no room


def _size(recording: Recording) -> int:
    tensors = [*recording.call.tensors, *tensors_in(recording.outputs)]
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


@dataclass
class Witness:
    """The worst of the small calls. A large one serves only if no small one is wrong."""

    found: Judgement | None = None
    _rank: tuple[int, bool, float] = (0, False, 0)

    def offer(self, found: Judgement | None) -> None:
        if not found or found.status == "unjudged":
            return
        severity, is_wrong = SEVERITY.index(found.status), found.status == "wrong"
        op, share = found.recording.call.op, found.measurement.share
        is_released = isinstance(op, Function) and not op.steps
        if (severity, True, share) <= self._rank or is_released:
            return
        size = _size(found.recording)
        is_small = size <= (_SMALL_IF_WRONG if is_wrong else _SMALL)
        rank = severity, is_small, share if is_small else -size
        if rank > self._rank and (is_small or (is_wrong and size < kept_calls.LARGEST)):
            self.found, self._rank = replace(found, recording=found.recording.kept()), rank

    def keep(self, folder: Path, title: str) -> KeptCall | None:
        """Only if the file alone gives the same judgement. One that a replay settled does not."""
        if not (found := self.found):
            return None
        names = (name for name, each in POLICIES.items() if each == found.policy.sampling(None))
        with signals.suppress(Exception), tempfile.TemporaryDirectory() as scratch:
            storage.save(found.recording, path := Path(scratch, "call.zip"))
            again = judge(storage.load(path), found.policy)
            content = files.read_bytes(path, kept_calls.LARGEST)
            share, first = (min(each.measurement.share, UNBOUNDED) for each in (again, found))
            if again.status == found.status and kept_calls.agree(share, first):
                name, policy = kept_calls.name_for(title, content), found.policy
                kept = KeptCall(name, found.status, first, next(names), policy.sample, policy.seed)
                files.write_atomically(folder / kept.path, content)
                return kept
        return None
