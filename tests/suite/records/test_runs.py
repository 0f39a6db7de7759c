"""Verdicts and stored formats."""

import hashlib
from xml.etree import ElementTree

import pytest

from greenproof import submission
from greenproof.containers import matrix
from greenproof.identity import digests
from greenproof.records import junit, manifest, runs, shadows, waivers
from greenproof.records.provenance import Stamp
from greenproof.report import store
from greenproof.support import files, text
from greenproof.support.errors import CommandError


@pytest.mark.parametrize(
    ("status", "requirement", "fields", "verdict"),
    [
        ("pass", "1.2", {}, "conformant"),
        ("warn", "1.7", {}, "conformant"),
        ("unsupported", "1.3", {}, "conformant"),
        ("unsupported", "5.3", {}, "conformant"),
        ("unsupported", "5.3", {"require_digests": True}, "incomplete"),
        ("unsupported", "1.2", {}, "incomplete"),
        ("pass", "1.2", {"not_run": ["e.f"]}, "incomplete"),
        ("pass", "1.2", {"stopped": "it was interrupted"}, "incomplete"),
        ("fail", "1.2", {"not_run": ["e.f"]}, "not-conformant"),
        ("error", "1.7", {}, "not-conformant"),
    ],
)
def test_verdict(make_run, status, requirement, fields, verdict):
    assert make_run(status, requirement, **fields).verdict == verdict


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_run_reads_back_as_people_save_it(make_run, tmp_path, encoding):
    run, path = make_run("fail", name="Φ²"), tmp_path / "run.json"
    path.write_bytes(files.to_json(run).replace("\n", "\r\n").encode(encoding))
    assert runs.parse_run(path) == run


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"schema": 1', '"schema": 2', "Upgrade greenproof"),
        ('"verdict": "not-conformant"', '"verdict": "conformant"', "its checks say not-conformant"),
        ("0.5", "NaN", "NaN is not a JSON number"),
        ('"status": "pass"', '"status": "ok"', r"checks\[0\].status cannot be 'ok'"),
        ('"emulated": false,', "", "device.emulated is missing"),
    ],
)
def test_a_damaged_run_is_refused(make_run, tmp_path, old, new, message):
    (path := tmp_path / "run.json").write_text(files.to_json(make_run("fail")).replace(old, new))
    with pytest.raises(CommandError, match=message):
        runs.parse_run(path)


def test_hostile_text_stays_text_in_junit(make_run, hostile):
    suite = ElementTree.fromstring(junit.render(make_run("fail", name=hostile))).find("testsuite")
    assert "<script>" in suite.get("name")


@pytest.mark.parametrize(
    ("raw", "clean"),
    [
        ('File "/home/some one/lib/x.py", line 3', 'File "x.py", line 3'),
        (r"at C:\Users\someone\x.py:3", "at x.py:3"),
        ("--dump_to=/tmp/someone/out", "--dump_to=out"),
        ("a / b at greenfit/kernel.py:3, 1/2", "a / b at greenfit/kernel.py:3, 1/2"),
    ],
)
def test_paths_lose_their_folders(raw, clean):
    assert text.anonymous(raw) == clean


def test_every_released_format_still_opens(stored):
    first, second, third = store.load(stored).entries
    assert (first.run.verdict, len(first.run.checks)) == ("not-conformant", 5)
    assert first.timings.cases[0].ratio()
    one = stored / "format-1"
    assert [op.name for op in shadows.read(one / "shadow.json").having("wrong")] == ["silu"]
    gaps = shadows.gaps(shadows.read(stored / "format-2/shadow.json"))
    assert [gap.name for gap in gaps] == ["linalg_matrix_exp", "pointers"]
    assert store.load(one).selftest.trials[0].as_expected
    assert files.read_record(digests.Store, one / "digests.json", digests.SCHEMA).entries
    assert waivers.read(one / "waivers.toml")[0].device == "acme"
    assert matrix.read(one / "matrix.toml").images["cpu"].require_digests
    assert submission.accepted(one / "submission.zip").run.verdict == "conformant-with-waivers"
    assert files.read_record(Stamp, one / "stamp.json", 1).name == "cpu"
    assert (second.timings.cases[0].processes, second.peer.peer) == (6, "igl 0.14.1")
    assert second.timings.tracked
    assert len(set(third.timings.cases[0].rounds)) > 1
    assert {"1.0", "1.1"} <= {path.stem for path in manifest.FOLDER.glob("*.json")}
    assert manifest.load("1.0").checks


@pytest.mark.parametrize(
    ("name", "checksum"),
    [
        ("1.0", "30bfdb9d32dba1fa"),
        ("1.1", "c32fbb4cb76570c4"),
        ("1.2-models", "c3dcb5bc085a4158"),
        ("1.2-ops", "c9699e4878bb32d8"),
        ("1.2", "34470a02448524b7"),
        ("1.3-compiled", "12cc00d8d76aae42"),
        ("1.3-models", "5a7c59ad15a24769"),
        ("1.3-ops", "f664257168932fe3"),
        ("1.3", "9bd2bc2308aa35de"),
    ],
)
def test_a_released_manifest_never_changes(name, checksum):
    """Stored runs are judged by it. Raise specification.VERSION instead."""
    text = (manifest.FOLDER / f"{name}.json").read_text("utf-8")
    assert hashlib.sha256(text.encode()).hexdigest().startswith(checksum)


def test_a_run_that_left_out_every_check_is_no_pass(make_run):
    left_out = [runs.Check("compiled.fusion[swiglu-float32]", "8.1", "unsupported")]
    assert make_run(covers="compiled", checks=left_out).verdict == "incomplete"
