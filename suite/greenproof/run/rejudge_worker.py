"""Judges stored recordings in a process of its own, since a crafted one may crash a host kernel."""

from pathlib import Path
from typing import Any

from greenproof.capture import storage
from greenproof.diagnose import locations
from greenproof.diagnose.witness import MOST_ELEMENTS
from greenproof.judge import POLICIES, judge
from greenproof.limits.schema import tensors_in
from greenproof.records.runs import UNBOUNDED
from greenproof.support.channel import Channel
from greenproof.support.errors import CommandError
from greenproof.support.statuses import PolicyName


def _judged(path: str, policy: PolicyName, sample: int | None, seed: int) -> dict[str, Any]:
    recording = storage.load(Path(path))
    tensors = [*recording.call.tensors, *tensors_in(recording.outputs)]
    if any(tensor.numel() > MOST_ELEMENTS for tensor in tensors):
        raise CommandError(f"{path} has a tensor of over {MOST_ELEMENTS:,} elements, the limit.")
    found = judge(recording, POLICIES[policy].sampling(sample, seed))
    place = "" if found.wrong is None else f"; wrong: {locations.describe(found.wrong)}"
    return {
        "status": found.status,
        "share": min(found.measurement.share, UNBOUNDED),
        "detail": found.reason or found.measurement.detail + place,
        # The oracle then rounds as much as the device, and differently on each host.
        "has_a_stable_share": recording.call.main_type not in ("float64", "complex128"),
    }


def main() -> None:
    channel = Channel()
    for request in channel.requests():
        try:
            channel.send("judged", **_judged(**request))
        except storage.UnknownHere as error:
            channel.send("judged", status="unjudged", share=0, detail=str(error))
        except CommandError as error:
            channel.send("refused", message=str(error))


if __name__ == "__main__":
    main()
