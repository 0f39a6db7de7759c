from dataclasses import replace
from pathlib import Path
from textwrap import dedent

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import greenproof
from greenfit.devices import vendor_of
from greenproof.capture.call import HOST
from greenproof.capture.recorder import Recorder, RecordingMode
from greenproof.capture.recording import Recording
from greenproof.judge import judge
from greenproof.limits.arithmetic import Conventions
from greenproof.limits.schema import base_name, tensors_in
from greenproof.records import manifest, runs, specification
from greenproof.records.runs import Check, Device, Run, Suite
from greenproof.records.timings import TimedCase, Timings
from greenproof.support import files

PLUG_IN = """
import os, torch
from pathlib import Path
from greenfit import devices
from greenproof.emulator import Emulator, Personality, interceptors, registration

class Acme(devices.Vendor):
    name = device_type = "acme"
    label, emulated = "Acme", True

def raising(error):
    def kernel(*args, **kwargs):
        raise error
    return kernel

registration.register(Emulator(Personality("acme", {personality})))
devices.register(Acme())
{code}
"""


class Replaced(TorchDispatchMode):
    """Calls `kernel(op, ...)` in place of the op of that name, in float32 and bfloat16."""

    def __init__(self, name, kernel):
        super().__init__()
        self.name, self.kernel = name, kernel

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if base_name(op) == self.name and args[0].dtype in (torch.float32, torch.bfloat16):
            return self.kernel(op, *args, **kwargs or {})
        return op(*args, **kwargs or {})


@pytest.fixture
def replaced():
    return Replaced


class Faulty(TorchDispatchMode):
    """Changes an op's first output, in any type but the oracle's."""

    def __init__(self, **faults):
        super().__init__()
        self.faults = faults

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        first = next(iter(tensors_in(result)), None) if isinstance(result, tuple) else result
        is_plain = type(first) is torch.Tensor and first.dtype != torch.float64
        if is_plain and (fault := self.faults.get(base_name(op))):
            first.copy_(fault(first))
        return result


@pytest.fixture
def faulty():
    return Faulty


@pytest.fixture
def make_run():
    def make(status="pass", requirement="1.2", name="Test device", **fields):
        run = Run(
            specification=specification.VERSION,
            verdict="incomplete",
            device=Device("cpu", name, False, "cpu", "cpu", described=True),
            suite=Suite(greenproof.__version__),
            date="2026-01-01T00:00:00Z",
            seconds=1.0,
            subject="greenfit",
            profile="quick",
            seed=0,
            environment={"torch": "2.13.0"},
            checks=[
                Check("a.b", "1.2", "pass", 0.5, 1),
                Check("c.d", requirement, status, detail=name),
            ],
        )
        run = replace(run, **fields)
        return replace(run, verdict=runs.verdict(run))

    return make


@pytest.fixture
def whole_run(make_run):
    """A run on the CPU that its manifest bears out. `changes` replace fields of checks, by id."""

    def whole_run(changes=None, **fields):
        known = manifest.load(specification.VERSION, fields.get("covers", "core"))
        checks = []
        for entry in known.of_profile("quick").values():
            check = Check(entry.id, entry.requirement, "pass")
            if "accelerator" in (entry.needs or ()):
                check.status = "unsupported"
            elif entry.limit is not None:
                check.measured, check.limit = 0, entry.limit
            checks.append(replace(check, **(changes or {}).get(entry.id, {})))
        suite = Suite(greenproof.__version__, limits=known.limits)
        return make_run(**{"checks": checks, "suite": suite} | fields)

    return whole_run


@pytest.fixture
def failed_run(whole_run):
    return whole_run({"ops.accuracy[cos-values]": {"status": "fail", "measured": 3}})


@pytest.fixture
def save():
    def save(folder, **records):
        for name, each in records.items():
            files.write_atomically(folder / f"{name}.json", files.to_json(each))
        return folder

    return save


@pytest.fixture
def acme(shell):
    """Runs a command on an emulated plug-in, whose module also holds `code`."""

    def acme(code, *words, personality="", **variables):
        shell.write("plug_in.py", PLUG_IN.format(code=dedent(code), personality=personality))
        return shell("run", "--import", "plug_in", "--device", "acme", *words, **variables)

    return acme


@pytest.fixture
def make_timings(make_run):
    def make(run=None, **ratios):
        """Each keyword is a benchmark, with hybrid / device per size."""
        run = run or make_run()
        cases = [
            TimedCase(name, size, {"device": [0.001] * 8, "hybrid": [0.001 * ratio] * 8})
            for name, sizes in (ratios or {"solve": {"32": 2}}).items()
            for size, ratio in sizes.items()
        ]
        fields = {name: getattr(run, name) for name in ("device", "suite", "date", "environment")}
        return Timings(**fields, factorisation="host-fallback", cases=cases)

    return make


@pytest.fixture
def hostile():
    return "GPU | <script>alert(1)</script> [x](http://e) *b* `c`\n# h\x00"


@pytest.fixture(scope="session")
def stored():
    return Path(__file__).with_name("stored")


@pytest.fixture
def damage():
    junk = [None, True, -1, 0, 10**400, 1e308, 1e-320, "", "x", [], [None], [0], {}, {"a": []}]

    def damage(data, draw):
        """Replace one value of parsed JSON, at any depth."""
        key = draw.choice(list(data) if isinstance(data, dict) else range(len(data)))
        if isinstance(data[key], dict | list) and data[key] and draw.random() < 0.85:
            damage(data[key], draw)
        else:
            data[key] = draw.choice(junk)

    return damage


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def recorder():
    return Recorder(HOST, vendor_of(HOST))


@pytest.fixture
def calls_of(recorder):
    """Each call, with its outputs, that a function makes forward and backward."""

    def calls_of(function, *inputs):
        inputs = [x.requires_grad_(x.is_floating_point()) for x in inputs]
        with (mode := RecordingMode(recorder)):
            outputs = [y for y in tensors_in(function(*inputs)) if y.requires_grad]
        gradients = [torch.randn_like(y) for y in outputs]
        with mode:
            torch.autograd.backward(outputs, gradients)
        return [(each.call, each.outputs) for each in mode.recordings]

    return calls_of


@pytest.fixture
def status(recorder):
    """Of a call with these outputs."""

    def status(call, *outputs, operand_roundoff=None):
        conventions = (
            Conventions(operand_roundoff) if operand_roundoff else recorder.conventions(call)
        )
        return judge(Recording(call, [*outputs], conventions)).status

    return status


@pytest.fixture
def split():
    """A run as its shards would have left it."""

    def split(run, count):
        def shard(index):
            own = run.checks[index::count]
            others = sorted({c.id for c in run.checks} - {c.id for c in own})
            part = replace(run, checks=own, not_run=others, shard=runs.Shard(index + 1, count))
            return replace(part, verdict=runs.verdict(part))

        return [*map(shard, range(count))]

    return split
