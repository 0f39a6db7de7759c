"""`greenproof compare`."""

import json
import re
from dataclasses import replace

import pytest

from greenproof.report import comparison
from greenproof.support import files
from greenproof.support.errors import CommandError


def test_compare_names_what_changed(whole_run, make_timings, tmp_path):
    changes = {"ops.accuracy[cos-values]": {"status": "error", "measured": None, "limit": None}}
    changes["ops.accuracy[sin-values]"] = {"measured": 0.9}
    before, after = whole_run(), whole_run(changes, environment={"torch": "2.14.0"})
    for name, run, ratio in (("a", before, 1), ("b", after, 2)):
        timings = replace(make_timings(run, solve={"32": ratio}), others=0.0)
        files.write_atomically(tmp_path / name / "run.json", files.to_json(run))
        files.write_atomically(tmp_path / name / "timings.json", files.to_json(timings))
    lines = [line.strip() for line in comparison.describe(tmp_path / "a", tmp_path / "b")]
    assert {
        "torch: 2.13.0 -> 2.14.0",
        "Statuses (conformant -> not-conformant)",
        "pass -> error: 1 check",
        "0% -> 90%: ops.accuracy[sin-values]",
        "solve 32 hybrid: 1 ms -> 2 ms (2.00 times)",
    } <= set(lines)
    assert not [line for line in lines if line.startswith("solve 32 device")]
    assert [*comparison.describe(tmp_path / "a", tmp_path / "a")].count("  no change") == 4
    with pytest.raises(CommandError, match="nothing to compare"):
        list(comparison.describe(tmp_path / "a/run.json", tmp_path / "b/timings.json"))


def test_compare_lists_all_on_request_and_as_json(whole_run, save, shell):
    failing = [c.id for c in whole_run().checks if c.id.startswith("ops.accuracy") and c.limit][:30]
    save(shell.folder / "a", run=whole_run())
    changes = {name: {"status": "fail", "measured": 3} for name in failing}
    save(shell.folder / "b", run=whole_run(changes))
    short, whole, data = (shell("compare", "a", "b", *w).out for w in ([], ["--all"], ["--json"]))
    assert [sum(name in text for name in failing) for text in (short, whole)] == [12, 30]
    assert re.search(r"verdict +conformant +not-conformant", short)
    found = json.loads(data)
    assert (found["regressions"], [each["id"] for each in found["changes"]]) == (30, failing)
