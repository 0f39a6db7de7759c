"""A saved recording is data, and gets the same judgement anywhere."""

import json
import math
import random
import zipfile
from operator import setitem

import pytest
import torch
from torch.nn import functional as f

from greenproof.capture import storage
from greenproof.capture.call import Call
from greenproof.capture.copies import storage_key
from greenproof.capture.function import trace
from greenproof.capture.recording import Recording
from greenproof.judge import judge
from greenproof.limits.arithmetic import Conventions
from greenproof.numerics.measure import same_bits
from greenproof.support.errors import CommandError

aten = torch.ops.aten


@pytest.fixture
def path(tmp_path):
    return tmp_path / "call.zip"


@pytest.fixture
def reloaded(path):
    return lambda recording: storage.save(recording, path) or storage.load(path)


def layout(x):
    return x.dtype, x.shape, x.stride(), x.storage_offset()


def test_strides_types_and_aliasing_are_kept(reloaded):
    base, flags = torch.randn(6, 10), torch.rand(3) < 0.5
    views = [base.T, base[1:, ::3], base[:1].expand(4, 10), base.view(torch.int16), base[0, 0]]
    others = [torch.randn(3).to(t) for t in (torch.bfloat16, torch.float8_e5m2, torch.cfloat)]
    tensors = [*views, *others, torch.empty(0, 3), flags, flags]
    copy = reloaded(Recording(Call(aten.cat.default, (tensors,)), [views[1], None]))
    assert [*map(layout, copy.call.tensors)] == [*map(layout, tensors)]
    assert all(map(same_bits, copy.call.tensors, tensors))
    assert len({storage_key(x)[0] for x in copy.call.tensors[:5]}) == 1
    assert copy.call.tensors[-1] is copy.call.tensors[-2]
    assert (copy.outputs[0] is copy.call.tensors[1], copy.outputs[1]) == (True, None)


def test_every_kind_of_argument_is_kept(reloaded):
    args = (1, 1.0, -0.0, True, 2**62 + 1, -math.inf, 2j, "tanh", None, [[1], []])
    kwargs = {"dtype": torch.half, "layout": torch.strided, "memory_format": torch.channels_last}
    call = Call(
        aten.add.Tensor, args, kwargs | {"device": torch.device("cpu")}, frozenset({1}), "x"
    )
    recording = Recording(call, [], Conventions(2.0**-10, True), "changed", torch.float64)
    assert repr(reloaded(recording)) == repr(recording)


def recording_of(function, *inputs):
    call = Call(trace(function, [x.clone() for x in inputs], "f"), inputs)
    return Recording(call, call.map_once(torch.clone, "cpu").run())


def test_real_calls_get_the_same_judgement(calls_of, reloaded):
    def work(x, weight):
        y = f.scaled_dot_product_attention(x, x, x, is_causal=True).masked_fill(x > 2, -math.inf)
        return f.dropout(f.layer_norm(y.exp(), [8], weight), 0.5).half().sort()[0]

    def function(x, weight):
        return f.layer_norm(x.mul_(2), [8], weight) + torch.arange(8.0).sin()

    inputs = torch.randn(1, 2, 5, 8), torch.randn(8)
    recordings = [recording_of(function, *inputs)]
    recordings += [Recording(*each) for each in calls_of(work, *inputs)]
    for recording in recordings:
        first, second = judge(recording), judge(reloaded(recording))
        assert (second.status, second.measurement) == ("right", first.measurement)


ON_THE_DEVICE = """
from pathlib import Path
from greenproof.capture import storage
from greenproof.capture.recorder import RecordingMode
from greenproof.device.under_test import find_dut
from greenproof.emulator import interceptors
from greenproof.judge import judge
from greenproof.support.settings import Settings
import torch

dut = find_dut(Settings("sim-cuda"))
interceptors["cos"] = lambda op, x: op(x) * 1.01
interceptors["exp"] = lambda op, x: op(x) * (1 + 2.0**-19)
interceptors["sin"] = lambda op, x: op(x.neg_()).neg_()
torch.backends.cuda.matmul.allow_tf32 = True
torch.set_default_dtype(torch.float64)
x, integers = torch.randn(16, 16).float().to(dut.device), torch.arange(9).to(dut.device)
with RecordingMode(dut.recorder) as mode:
    x.T.cos(), x.exp(), x @ x, integers / 7, x.sin()
for number, recording in enumerate(mode.recordings):
    storage.save(recording, Path(f"{number}.zip"))
    print((found := judge(recording)).status, found.measurement)
"""
WITHOUT_IT = """
import sys
from pathlib import Path
from greenproof.capture import storage
from greenproof.judge import judge

for path in sorted(Path().glob("*.zip")):
    print((found := judge(storage.load(path))).status, found.measurement)
assert not {"greenfit", "greenproof.emulator"} & set(sys.modules)
"""


def test_a_faulty_devices_recordings_are_judged_alike_without_it(shell):
    there, here = (shell.python(shell.write("p.py", each)) for each in (ON_THE_DEVICE, WITHOUT_IT))
    statuses = [line.split()[0] for line in there.out.splitlines()]
    assert statuses == ["wrong", "imprecise", "imprecise", "right", "wrong"], there.err
    assert (here.code, here.out) == (0, there.out), here.err


def test_a_stored_recording_opens(stored):
    found = judge(storage.load(stored / "format-1/recording.zip"))
    assert (found.status, found.wrong.nonzero().tolist()) == ("wrong", [[1, 2]])


def rewritten(path, change, **options):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(index := json.loads(members["recording.json"]))
    with zipfile.ZipFile(path, "w", **options) as archive:
        for name, content in (members | {"recording.json": json.dumps(index)}).items():
            archive.writestr(name, content)


def as_op(index, name):
    index["call"]["call"][0]["op"] = name


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda index: as_op(index, "os.system"), "has no op"),
        (lambda index: as_op(index, "aten.exp.__class__"), "has no op"),
        (lambda index: as_op(index, "acme.gelu.default"), "Import the module"),
        (lambda index: as_op(index, "aten.from_file.default"), "opens a file"),
        (lambda index: index["outputs"].append({"setting": "torch.load"}), "damaged"),
        (lambda index: setitem(index["tensors"][0], 4, 99), "damaged"),
        (lambda index: setitem(index["tensors"][0], slice(2, 4), [[2**40], [0]]), "elements"),
        (lambda index: index.update(schema=2), "Upgrade"),
    ],
)
def test_refusals(path, change, message):
    storage.save(Recording(Call(aten.exp.default, (torch.ones(3),)), [torch.ones(3)]), path)
    rewritten(path, change)
    with pytest.raises(CommandError, match=message):
        storage.load(path)


def test_a_pickle_and_a_compressed_archive_are_refused(path):
    storage.save(Recording(Call(aten.exp.default, (torch.ones(3),)), []), path)
    for spoil in (
        lambda: rewritten(path, dict, compression=zipfile.ZIP_DEFLATED),
        lambda: torch.save(print, path),
        path.unlink,
    ):
        spoil()
        with pytest.raises(CommandError, match=r"is no recording|cannot read"):
            storage.load(path)


def test_no_edit_gives_a_traceback(path, damage):
    recording = recording_of(lambda x: x.exp() * torch.ones(3), torch.ones(3))
    refused = 0
    for seed in range(300):
        storage.save(recording, path)
        rewritten(path, lambda index, seed=seed: damage(index, random.Random(seed)))
        try:
            judge(storage.load(path))
        except CommandError:
            refused += 1
    assert 100 < refused < 300
