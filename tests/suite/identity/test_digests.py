"""Bit identity across commits, on a build that has no committed digests."""

import json
from types import SimpleNamespace

import pytest

from greenproof.identity import digests
from greenproof.records.runs import Check, Shard
from greenproof.run import runner
from greenproof.support.errors import CommandError, Exit


@pytest.mark.slow
def test_a_runner_keeps_its_own_and_is_held_to_them(shell, copy_source):
    copy = copy_source("suite/greenproof", shell.folder / "copy/greenproof")
    (copy / "identity/digests.json").write_text('{"schema": 1, "entries": []}')
    with (copy / "identity/cpu_fits.py").open("r+") as file:  # one case is enough here, and quicker
        source = file.read().replace('(*GREENS, "small")', '("gaussian",)')
        file.seek(0), file.truncate(), file.write(source)

    def run():
        words = ["run", "--device", "cpu", "--digests", "own", "-k", "committed_digests"]
        return shell(*words, PYTHONPATH=shell.python_path(copy.parent))

    assert [[*run().statuses.values()] for _ in range(2)] == [["unsupported"], ["pass"]]
    own = json.loads((path := shell.folder / "own/digests.json").read_text())
    own["entries"][0]["digests"]["gaussian"] = "as an earlier commit gave it"
    path.write_text(json.dumps(own))
    assert ((done := run()).code, json.loads(path.read_text())) == (1, own)
    assert "-k identity.committed_digests --digests DIR" in done.out


def test_the_digest_process_sees_no_gpu(shell):
    entry = '{"key": {"visible": "%s"}, "digests": {}}'
    shell.stand_in("launcher", f"printf '{entry}' \"${{CUDA_VISIBLE_DEVICES-all}}\"")
    found = digests.in_fresh_process(launcher=[str(shell.folder / "bin/launcher")])
    assert found.key == {"visible": ""}


def first_run(folder, shard):
    check, journalled = Check("identity.committed_digests", "5.3", "unsupported"), []
    supervisor = SimpleNamespace(checks={check.id: check}, stopped=None)
    runner._keep_digests(supervisor, SimpleNamespace(add=journalled.append), folder, shard)
    return supervisor.checks[check.id], supervisor.stopped, journalled


@pytest.mark.parametrize("shard", [None, Shard(1, 2)])
@pytest.mark.parametrize(
    ("error", "status", "is_stopped"),
    [
        (None, "fail", False),
        (CommandError("it crashed", Exit.INCOMPLETE), "error", False),
        (KeyboardInterrupt(), "unsupported", True),
    ],
)
def test_a_first_run_is_held_to_the_baseline(
    monkeypatch, tmp_path, shard, error, status, is_stopped
):
    def differing(*_, source="subject", **__):
        if error:
            raise error
        return digests.BuildDigests(key={}, digests={"gaussian": source})

    monkeypatch.setattr(digests, "in_fresh_process", differing)
    check, stopped, journalled = first_run(tmp_path, shard)
    assert (check.status, bool(stopped), [*tmp_path.iterdir()]) == (status, is_stopped, [])
    assert [each.check for each in journalled] == [check] * check.failed


def test_a_resumed_first_run_is_held_to_what_it_recorded(monkeypatch, tmp_path):
    def with_bits(bits):
        key = dict.fromkeys(["torch", "blas", "instruction_set", "system"], "any")
        found = digests.BuildDigests(key, {"gaussian": bits})
        monkeypatch.setattr(digests, "in_fresh_process", lambda **_: found)
        return first_run(tmp_path, None)[0].status

    assert [*map(with_bits, "aab")] == ["unsupported", "unsupported", "fail"]
    assert [each.digests for each in digests.own_entries(tmp_path)] == [{"gaussian": "a"}]
