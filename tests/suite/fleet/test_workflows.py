import json
import re
import subprocess

import pytest
import yaml


def data_of(page):
    return json.loads(re.search(r'<script id="data".*?>(.*?)</script>', page.read_text())[1])


def test_the_gate_and_the_site_show_a_new_driver_a_failure_and_a_silent_runner(five_days, fleet):
    gates, site = five_days
    assert [gate.succeeded for gate in gates] == [True, True, True, False, False]
    assert [gate.summary.partition("\n")[0] for gate in gates[2:]] == [
        "## Passed on 3 of 3 pools",
        "## Not passed: gamma (no result)",
        "## Not passed: beta (failed), gamma (no result)",
    ]
    assert ["driver 580.2" in gate.summary for gate in gates] == [False, False, True, True, True]
    assert "op mm: 40 times its limit, in ops.accuracy" in gates[-1].summary
    assert "<script" not in gates[-1].summary

    drift = data_of(site / "pool-alpha.html")["drift"]
    assert drift["changes"] == [{"date": drift["dates"][2], "text": "driver 580.2"}]
    assert len(set(drift["commits"])) == 1
    moved_most = next(iter(drift["groups"][0]["charts"]["All ops"].items()))
    assert moved_most == ("mm (1.2)", [0.1, 0.1, 0.7, 0.7, 0.7])
    assert data_of(site / "pool-beta.html")["drift"]["outcomes"][3:] == ["passed", "failed"]
    assert data_of(site / "pool-gamma.html")["drift"]["outcomes"][3:] == ["no result"] * 2

    first_page = (site / "index.html").read_text()
    rows = re.findall(
        r'<tr( class="stale")?[^>]*>\n<td><a href="pool-(\w+).*?badge ([\w-]+)', first_page, re.S
    )
    assert rows == [
        ("", "alpha", "passed"),
        ("", "beta", "failed"),
        (' class="stale"', "gamma", "no-result"),
    ]
    assert not any("<script>alert" in page.read_text() for page in site.glob("*.html"))

    again = fleet.record()
    assert len(data_of(again / "pool-gamma.html")["drift"]["dates"]) == 5


def test_a_fork_gets_no_self_hosted_runner_and_the_result_says_so(fleet):
    gate = fleet.judge(1, trusted=False)
    assert (gate.succeeded, fleet.actions.artifacts) == (False, {})
    assert "no pool ran. SKIPPED, and so not judged: alpha, beta, gamma" in gate.summary
    assert "::warning title=Accelerators skipped::" in gate.log


@pytest.mark.parametrize("workflow", ["conformance.yml", "fleet.yml"])
def test_the_gate_needs_every_other_job_and_always_runs(root, workflow):
    jobs = yaml.safe_load((root / ".github/workflows" / workflow).read_text())["jobs"]
    assert ({*jobs["gate"]["needs"], "gate"}, jobs["gate"]["if"]) == (set(jobs), "always()")


@pytest.mark.parametrize("result", ["success", "failure", "cancelled", "skipped"])
@pytest.mark.parametrize("job", ["checks", "fleet", "history"])
def test_only_the_history_may_be_skipped(fleet, job, result):
    results = dict.fromkeys(["checks", "fleet", "history"], "success") | {job: result}
    needs = {f"needs.{name}.result": each for name, each in results.items()}
    gate = fleet.actions.run("conformance.yml", "gate", **needs)
    assert gate.succeeded == (result == "success" or (job == "history" and result != "failure"))


def test_the_sites_artifact_is_kept_as_long_as_any_other(root):
    jobs = yaml.safe_load((root / ".github/workflows/history.yml").read_text())["jobs"]
    [upload] = [step for step in jobs["record"]["steps"] if "upload-pages" in step.get("uses", "")]
    assert upload["with"]["retention-days"] == 0


def test_a_point_that_another_run_pushed_meanwhile_is_kept(fleet, root):
    fleet.judge(1)
    early = fleet.record().parent
    fleet.judge(2)
    fleet.record()
    (early / "greenproof-points/alpha/late.json").write_text("{}")
    steps = yaml.safe_load((root / ".github/workflows/history.yml").read_text())["jobs"]["record"]
    [script] = [step["run"] for step in steps["steps"] if step.get("name") == "Extend it"]
    subprocess.run(["bash", "-e", "-c", script], cwd=early, check=True)
    listing = ["git", "ls-tree", "--name-only", "greenproof-history:alpha"]
    assert len(subprocess.check_output(listing, cwd=fleet.actions.repository).split()) == 3
