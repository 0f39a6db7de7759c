"""Kept calls are judged again with no device, and whatever departs from them is found."""

import random
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from greenproof import cli, submission
from greenproof.capture import storage
from greenproof.capture.call import Call
from greenproof.capture.recording import Recording
from greenproof.diagnose.witness import Witness
from greenproof.judge import CORE, judge
from greenproof.records import kept_calls, runs
from greenproof.records.kept_calls import KeptCall
from greenproof.run import rejudging
from greenproof.support import files
from greenproof.support.errors import CommandError

CHECK = "ops.accuracy[cos-values]"
X = torch.linspace(-3, 3, 50)


def judged(factor=1.0, x=X):
    return judge(Recording(Call(torch.ops.aten.cos.default, (x,)), [x.cos() * factor]), CORE)


@pytest.fixture
def kept(whole_run, save, tmp_path):
    """A whole run in `tmp_path`, with one call of cos. `claims` replace what is stated of it."""

    def kept(factor, check=None, **claims):
        (witness := Witness()).offer(judged(factor))
        call = replace(witness.keep(tmp_path, CHECK), **claims)
        fields = {"status": "pass" if call.share <= 1 else "fail", "measured": call.share}
        run = whole_run({CHECK: fields | {"kept": call} | (check or {})})
        save(tmp_path, run=run)
        return tmp_path / call.path

    return kept


@pytest.fixture
def rejudge(capsys):
    def rejudge(path):
        code = cli.main(["rejudge", str(path)])
        return code, "".join(capsys.readouterr())

    return rejudge


@pytest.mark.parametrize(
    ("factor", "check", "claims", "code", "words"),
    [
        (1, {}, {}, 0, "AGREES with the result, which is conformant"),
        (1.1, {}, {}, 1, "AGREES with the result, which is not-conformant"),
        (
            1.1,
            {"status": "pass", "measured": 0.5},
            {},
            1,
            "a status that its kept call contradicts",
        ),
        (1.1, {"measured": 2}, {}, 1, "a measurement that its kept call exceeds"),
        (1.1, {}, {"status": "right", "share": 0.5}, 1, "its recording is wrong"),
        (1, {}, {"policy": "default"}, 1, "laxer limits"),
        (1, {}, {"sample": 1}, 1, "a smaller sample"),
    ],
)
def test_a_result_is_held_to_its_calls(kept, rejudge, tmp_path, factor, check, claims, code, words):
    kept(factor, check, **claims)
    found = rejudge(tmp_path)
    assert (found[0], words in found[1]) == (code, True), found[1]


def test_verify_says_what_share_it_checked_and_finds_a_forgery(kept, tmp_path):
    kept(1)
    submission.pack(tmp_path, packed := tmp_path / "a.zip")
    assert "judged again for 1 of " in (text := submission.verify(packed).render())
    assert "VERIFIED" in text
    kept(1.1, status="right", share=0.5)
    submission.pack(tmp_path, forged := tmp_path / "b.zip")
    assert "REJECTED" in submission.verify(forged).render()
    with pytest.raises(CommandError, match="would be rejected"):
        submission.pack(tmp_path, packed)


def test_an_altered_absent_or_oversized_recording(kept, rejudge, tmp_path):
    content = (path := kept(1)).read_bytes()
    path.write_bytes(content[:-200] + b"\1" + content[-199:])
    assert [(code, "was altered" in text) for code, text in map(rejudge, (tmp_path, path))] == [
        (1, True),
        (2, True),
    ]
    with path.open("wb") as file:
        file.truncate(kept_calls.LARGEST + 1)
    assert "is larger than 128 MiB" in rejudge(tmp_path)[1]
    path.unlink()
    assert rejudge(tmp_path)[0] == 4


def test_one_recording_alone(kept, rejudge, tmp_path):
    assert rejudge(kept(1.1))[0] == 1
    terms = torch.rand(64, 64).half()
    in_16_bits = Recording(Call(torch.ops.aten.sum.dim_IntList, (terms, [0])), [sum(terms)])
    storage.save(in_16_bits, tmp_path / "sum")
    code, text = rejudge(tmp_path / "sum")
    assert (code, "is imprecise" in text) == (4, True)
    vast = torch.zeros(()).expand(2**15, 2**15)
    storage.save(Recording(Call(torch.ops.aten.cos.default, (vast,)), [vast]), tmp_path / "vast")
    assert "elements, the limit" in rejudge(tmp_path / "vast")[1]


def test_a_result_without_calls_has_not_been_checked(whole_run, save, rejudge, tmp_path):
    assert rejudge(save(tmp_path, run=whole_run()))[0] == 4


def test_a_small_wrong_call_is_the_best_witness():
    witness, large = Witness(), torch.linspace(-3, 3, 2**18)
    sizes = []
    for found in judged(x=large), judged(), judged(2, large), judged(1.01), judged(3, large):
        witness.offer(found)
        sizes.append(witness.found and len(witness.found.recording.outputs[0]))
    assert sizes == [None, 50, 2**18, 50, 50]


def test_every_failure_and_the_closest_passes_are_kept_within_the_room(tmp_path):
    draw, holders = random.Random(0), []
    for number in range(300):
        content, share = draw.randbytes(1000), 9 if number < 10 else number / 300
        call = KeptCall(
            kept_calls.name_for("a", content), "wrong" if share > 1 else "right", share, "core"
        )
        files.write_atomically(tmp_path / call.path, content)
        holders.append(SimpleNamespace(kept=call))
    kept_calls.choose(holders, [tmp_path], 0.06)
    chosen = [number for number, each in enumerate(holders) if each.kept]
    assert (len(chosen), chosen[:10], chosen[-20:]) == (60, [*range(10)], [*range(280, 300)])
    kept_calls.choose(holders, [tmp_path], 0.001)
    assert sum(bool(each.kept) for each in holders) == 10


@pytest.mark.parametrize("name", ["vulkan-core", "vulkan-ops", "webgpu-core"])
def test_the_calls_of_real_backends_keep_their_statuses(stored, tmp_path, name):
    """A change of a limit that fails this would fail those backends, or pass their faults."""
    shutil.unpack_archive(stored / f"calls/{name}.zip", tmp_path)
    run = files.read_record(runs.Run, tmp_path / "run.json", runs.SCHEMA)
    found = rejudging.rejudge(run, rejudging.in_folder(tmp_path))
    kept = {check.id: check.kept.status for check in run.checks if check.kept}
    assert (found.judged, found.objections) == (len(kept), [])
    statuses = {name: answer.status for name, (_, answer) in found.findings.items()}
    assert statuses == {name: status for name, status in kept.items() if status != "right"} != {}
