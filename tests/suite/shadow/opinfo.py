"""Judges torch's CPU kernels on the samples of OpInfo, its own table of test inputs.

opinfo.py TYPE [NAME]... prints which float ops have a limit, and each that is not right.
"""

import sys
import warnings
from collections import defaultdict
from contextlib import suppress
from itertools import islice

import torch

from greenfit.devices import vendor_of
from greenproof.capture.call import HOST
from greenproof.capture.recorder import Recorder, RecordingMode
from greenproof.judge import DEFAULT, judge
from greenproof.limits.schema import tensors_in


def is_dense(call):
    return all(t.layout == torch.strided for t in call.tensors)


class Survey(RecordingMode):
    def __init__(self):
        super().__init__(Recorder(HOST, vendor_of(HOST)), is_dense)
        self.worst, self.reasons = {}, defaultdict(set)

    def keep(self, recording):
        if any(
            t.is_floating_point() for t in recording.call.tensors + tensors_in(recording.outputs)
        ):
            found, name = judge(recording, DEFAULT.sampling(2**20)), recording.call.name
            self.worst[name] = max(found, self.worst.get(name, found), key=lambda each: each.rank)
            if found.reason:
                self.reasons[name].add(found.reason)


def survey(dtype, names=(), samples=40):
    from torch.testing._internal.common_methods_invocations import op_db

    seen = Survey()
    for info in op_db:
        if dtype not in info.supported_dtypes("cpu") or (names and info.name not in names):
            continue
        trains = dtype in info.supported_backward_dtypes("cpu") and info.supports_autograd
        if "empty" in info.name or info.name.startswith("resize"):  # their results are garbage
            continue
        for sample in islice(info.sample_inputs("cpu", dtype, requires_grad=trains), samples):
            with suppress(Exception), warnings.catch_warnings(action="ignore"), seen:
                outputs = tensors_in(info(sample.input, *sample.args, **sample.kwargs))
                outputs = [each for each in outputs if each.requires_grad]
                torch.autograd.backward(outputs, [torch.randn_like(each) for each in outputs])
    return seen


if __name__ == "__main__":
    seen = survey(getattr(torch, sys.argv[1]), sys.argv[2:])
    for _, found in sorted(seen.worst.items()):
        if found.status in ("wrong", "imprecise"):
            print(found.status, f"{found.rank[1]:.3g}", found.measurement.detail)
    for name, reasons in sorted(seen.reasons.items()):
        print(
            "some calls of" if seen.worst[name].status != "unjudged" else "all calls of",
            name,
            *sorted(reasons)[:3],
            sep=" | ",
        )
    judged = sum(found.status != "unjudged" for found in seen.worst.values())
    print(f"{judged} of {len(seen.worst)} float ops have a limit")
