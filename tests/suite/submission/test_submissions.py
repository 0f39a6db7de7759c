"""`pack` and `verify`. The edits come with fresh checksums, as a careful forger's would."""

import json
import random
import re
import stat
import zipfile
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from greenproof import report, submission
from greenproof.records import run_folder, runs
from greenproof.report import comparison
from greenproof.submission import archive, contents, page
from greenproof.support import files
from greenproof.support.errors import CommandError


@pytest.fixture(scope="module")
def members(stored):
    return archive.read(stored / "format-1/submission.zip")


@pytest.fixture
def run(members):
    return json.loads(members["run.json"])


@pytest.fixture
def forge(members, tmp_path):
    def forge(run, **others):
        """Without the page, which an archive of another revision may word differently."""
        forged = {n: each for n, each in members.items() if n.startswith("reproducers/")}
        forged |= {"run.json": json.dumps(run).encode(), **others}
        index = json.loads(members[contents.INDEX])
        index["packed_by"]["code"] = "another"
        index["sha256"] = {name: contents.checksum(each) for name, each in forged.items()}
        archive.write(path := tmp_path / "s.zip", forged | {contents.INDEX: json.dumps(index)})
        return path

    return forge


def outcome(path):
    try:
        found = submission.verify(path)
    except CommandError as error:
        return error.code, str(error)
    return found.code, found.render()


def first(run, status="pass"):
    return next(c for c in run["checks"] if c["status"] == status and "measured" in c)


def test_the_unedited_run_passes_and_is_flagged(run, forge):
    code, text = outcome(forge(run))
    assert (code, "EMULATED" in text, "waived: ops.accuracy[cos-values]" in text) == (0, True, True)


def unwaive(run, **changes):
    first(run, "waived").update(changes)
    run.update(waivers=[], verdict="conformant")


EDITS = {
    "missing check": lambda run: run["checks"].pop(),
    "duplicate check": lambda run: run["checks"].append(run["checks"][0]),
    "unknown check": lambda run: run["checks"].append(first(run) | {"id": "ops.easy"}),
    "a loosened limit": lambda run: first(run).update(limit=2),
    "over its limit": lambda run: first(run).update(measured=2),
    "without its measurement": lambda run: first(run).update(measured=None, limit=None),
    "the verdict is given as": lambda run: run.update(verdict="conformant"),
    "no waiver that can cover it": lambda run: run.update(waivers=[]),
    "marked as advisory": lambda run: unwaive(run, status="warn"),
    "another requirement": lambda run: unwaive(run, status="warn", requirement="1.7"),
    "cannot excuse it": lambda run: unwaive(run, status="unsupported", not_offered=True),
    "catch-all": lambda run: run["waivers"][0]["waiver"].update(check="*"),
    "waived, with no": lambda run: run["waivers"][0]["waiver"].update(expires="2020-01-01"),
    "limit formulas": lambda run: run["suite"].update(limits="0"),
    "missing checks": lambda run: run.update(profile="full"),
    "no profile": lambda run: run.update(profile="tiny"),
}


@pytest.mark.parametrize("reason", EDITS)
def test_an_edit_is_rejected(run, forge, reason):
    EDITS[reason](run)
    code, text = outcome(forge(run))
    assert (code, reason in text, "REJECTED" in text) == (1, True, True), text


def test_an_honest_failure_is_no_pass_and_is_published_as_what_it_is(run, forge, tmp_path):
    unwaive(run, status="fail")
    code, text = outcome(path := forge(run | {"verdict": "not-conformant"}))
    assert (code, "is intact" in text) == (1, True)
    with pytest.raises(CommandError, match="not accepted"):
        submission.accepted(path)
    report.write(tmp_path / "results", tmp_path / "REPORT.md", [path])
    assert "submitted | not-conformant" in (tmp_path / "REPORT.md").read_text()


def test_a_failure_that_ended_early_is_not_published(run, forge):
    unwaive(run, status="fail")
    run |= {"verdict": "not-conformant", "not_run": [run["checks"].pop()["id"]], "stopped": "x"}
    with pytest.raises(CommandError, match="1 check did not run"):
        submission.publishable(forge(run))


def test_a_failure_that_claims_to_pass_is_not_published(run, forge, tmp_path):
    unwaive(run, status="fail")
    with pytest.raises(CommandError, match="not accepted"):
        report.write(tmp_path / "results", tmp_path / "REPORT.md", [forge(run)])
    assert not (tmp_path / "results").exists()


def test_an_older_specification_is_superseded_and_a_newer_one_refused(run, forge):
    assert outcome(forge(run | {"specification": "9.0"}))[0] == 2
    assert outcome(forge(run | {"schema": 2}))[0] == 2
    code, text = outcome(forge(run))
    assert (code, "SUPERSEDED" in text) == (0, True)


def test_a_bad_checksum_and_a_stray_member_are_rejected(run, forge, members, tmp_path):
    archive.write(path := tmp_path / "x.zip", members | {"run.json": members["run.json"] + b" "})
    code, text = outcome(path)
    assert (code, "bad checksum" in text) == (1, True)
    assert outcome(forge(run, **{"setup.py": b""}))[0] == 1


def test_packing_repeats_itself_and_binds_the_page(members, tmp_path):
    (tmp_path / "run.json").write_bytes(members["run.json"])
    for name in "ab":
        submission.pack(tmp_path, tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    packed = archive.read(tmp_path / "a")
    index = json.loads(packed[contents.INDEX])
    index["sha256"][contents.PAGE] = contents.checksum(b"Fine")
    archive.write(
        tmp_path / "b", packed | {contents.PAGE: b"Fine", contents.INDEX: json.dumps(index)}
    )
    assert [outcome(tmp_path / name)[0] for name in "ab"] == [0, 1]
    with pytest.raises(CommandError, match="is not an archive"):
        submission.pack(tmp_path, tmp_path / "run.json")


def link():
    info = zipfile.ZipInfo("run.json")
    info.external_attr = stat.S_IFLNK << 16
    return info


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        *(({n: b""}, "plain name") for n in ("../x", "/x", "a/b/c", "C:x", "a\\b")),
        ({link(): b"elsewhere"}, "a link"),
        ({"a": b"", "A": b""}, "same name"),
        ({str(n): b"" for n in range(archive.MOST_MEMBERS + 1)}, "more than 2,000 members"),
        ({"run.json": bytes(archive.LARGEST_TEXT + 1)}, "larger than 4 MiB"),
    ],
)
def test_an_unsound_archive_is_unreadable(tmp_path, entries, message):
    with zipfile.ZipFile(path := tmp_path / "s.zip", "w", zipfile.ZIP_DEFLATED) as packed:
        for name, content in entries.items():
            packed.writestr(name, content)
    code, text = outcome(path)
    assert (code, message in text, [*tmp_path.iterdir()]) == (2, True, [path])


def test_damaged_bytes_pass_only_where_no_member_changed(stored, members, tmp_path):
    draw, codes, path = random.Random(0), set(), tmp_path / "s.zip"
    for _ in range(300):
        content = bytearray((stored / "format-1/submission.zip").read_bytes())
        at = draw.choice([draw.randrange(len(content)), -draw.randrange(1, 500)])
        content[at : at + draw.randrange(3) or None] = draw.randbytes(draw.randrange(1, 3))
        path.write_bytes(content)
        codes.add(code := outcome(path)[0])
        assert code or archive.read(path) == members
    assert {1, 2} <= codes


def test_no_single_edit_clears_a_failure(run, forge, damage):
    unwaive(run, status="fail")
    draw, codes, text = random.Random(0), set(), json.dumps(run)
    for number in range(150):
        edited = json.loads(text)
        damage(first(edited, "fail") if number % 3 == 0 else edited, draw)
        codes.add(outcome(forge(edited))[0])
    assert codes == {1, 2}


def test_the_page_keeps_text_as_text_and_fetches_nothing(run, hostile, make_timings):
    judged = files.convert(runs.Run, run)
    judged.device.name = judged.waivers[0].waiver.reason = judged.environment["cpu"] = hostile
    judged.checks.append(replace(judged.checks[-1], id=hostile, status="fail", measured=2, limit=1))
    judged.checks[-1].detail = judged.checks[-1].requirement = hostile
    timings = make_timings(epoch={"small": 2, hostile: 3})
    tags, attributes, html = set(), set(), page.render(judged, timings)
    assert "<td>device 1; hybrid 2</td><td>2.00 (2.00 to 2.00)</td>" in html

    class Listing(HTMLParser):
        def handle_starttag(self, tag, pairs):
            tags.add(tag)
            attributes.update(name for name, _ in pairs)

    Listing().feed(html)
    assert ("svg" in tags, "script" in tags, attributes & {"src", "href"}) == (True, False, set())
    assert not re.search(r"url\(|@import", html)


def test_a_submission_is_published_as_submitted(shell, stored):
    sample = stored / "format-1/submission.zip"
    assert shell("verify", sample, "--html", "page.html").code == 0
    assert shell("report", "--add", sample).code == 0
    row = r"\| emulated, submitted \| conformant-with-waivers"
    assert re.search(row, (shell.folder / "REPORT.md").read_text())


def test_the_fresh_page_has_every_flag_and_cites_only_what_is_packed(shell, run, save):
    reproducer = first(run, "waived")["reproducer"]
    folder = save(shell.folder / "out", run=files.convert(runs.Run, run))
    assert shell("pack", folder, "--out", "s.zip").code == 0
    said = shell("verify", "s.zip", "--html", "page.html").out
    flags = re.findall(r"^  ([A-Z ]{4,}):", said, re.MULTILINE)
    assert {"SUPERSEDED", "OTHER SUITE", "REPRODUCERS LEFT OUT"} <= set(flags)
    html = (shell.folder / "page.html").read_text()
    assert [flag for flag in flags if f"{flag}:" not in html] == []
    assert f"<td>{reproducer}" not in html
    assert reproducer.encode() not in archive.read(shell.folder / "s.zip")[contents.PAGE]


@pytest.mark.parametrize(("torch", "is_flagged"), [("2.13.0", False), ("2.9.0", True)])
def test_timings_from_another_torch_are_flagged(
    whole_run, make_timings, save, tmp_path, torch, is_flagged
):
    timings = replace(make_timings(whole_run()), environment={"torch": torch})
    submission.pack(save(tmp_path, run=whole_run(), timings=timings), tmp_path / "s.zip")
    code, text = outcome(tmp_path / "s.zip")
    assert (code, "OTHER SOFTWARE: the timings were made with torch 2.9.0" in text) == (
        0,
        is_flagged,
    )


def test_the_manifest_is_that_of_the_checks(shell):
    done = shell("manifest")
    assert done.code == 0, done.err


def test_submissions_of_other_devices_or_drivers_are_filed_apart(run, forge, stored, tmp_path):
    paths = [stored / "format-1/submission.zip"]
    for number, change in enumerate([{"name": "Other"}, {"facts": {"driver": "0.9"}}]):
        forged = forge(run | {"device": run["device"] | change})
        paths.append(forged.rename(tmp_path / f"{number}.zip"))
    assert len(report.write(tmp_path / "results", tmp_path / "REPORT.md", paths)) == 3
    assert "  device.facts.driver: 1.0 -> 0.9" in comparison.describe(paths[0], paths[2])


@pytest.mark.parametrize("differs", ["device", "seed", "no timings", "fewer timings"])
def test_an_archive_is_replaced_only_by_a_result_that_repeats_it(
    shell, whole_run, make_timings, differs
):
    run = whole_run()
    changes = {"device": {"device": replace(run.device, name="another")}, "seed": {"seed": 1}}
    for name, each in ("first", run), ("other", replace(run, **changes.get(differs, {}))):
        run_folder.publish(each, [], shell.folder / name)
    if "timings" in differs:
        run_folder.store(
            make_timings(run, solve={"32": 2, "64": 2}), shell.folder / "first", "timings.json"
        )
    if differs == "fewer timings":
        run_folder.store(make_timings(run), shell.folder / "other", "timings.json")
    assert [shell("pack", "first", "--out", "a.zip").code for _ in range(2)] == [0, 0]
    packed = (shell.folder / "a.zip").read_bytes()
    assert "does not repeat" in shell("pack", "other", "--out", "a.zip").err
    assert (shell.folder / "a.zip").read_bytes() == packed


def test_timings_that_the_archive_lacks_are_named(shell, whole_run, make_timings):
    run_folder.publish(run := whole_run(), [], out := shell.folder / "out")
    run_folder.store(replace(make_timings(run), omitted=["solve[64]"]), out, "timings.json")
    run_folder.store(make_timings(run), out, "peer.json")
    packed = shell("pack", "out", "--out", "a.zip")
    assert ("PARTIAL TIMINGS" in packed.out, "peer.json is not in it" in packed.err) == (True, True)
