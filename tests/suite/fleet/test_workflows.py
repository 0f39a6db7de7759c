import json
import re
import subprocess

import pytest
import yaml


def data_of(page):
    return json.loads(re.search(r'<script id="data".*?>(.*?)</script>', page.read_text())[1])


def text_of(page):
    return " ".join(
        re.sub(
            r"<[^>]*>", "", page.read_text().partition("<footer>")[0].replace("<dd>", " ")
        ).split()
    )


def test_a_week_from_the_pools_file_to_the_pages(week, fleet):
    gates, site = week
    assert [gate.succeeded for gate in gates] == [True, False, True, True, False, False, False]
    assert [gate.summary.partition("\n")[0] for gate in gates[3:6]] == [
        "## Passed on 3 of 3 pools",
        "## Not passed: gamma (no result)",
        "## Not passed: beta (failed), gamma (no result)",
    ]
    assert ["driver 580.2" in gate.summary for gate in gates] == [False] * 3 + [True] * 4
    assert "op mm: 40 times its limit, in ops.accuracy" in gates[-1].summary
    assert "<script" not in gates[-1].summary

    day = [None, *(date[:10] for date in data_of(site / "pool-alpha.html")["drift"]["dates"])]
    assert data_of(site / "pool-gamma.html")["drift"]["outcomes"][3:5] == ["passed", "no result"]
    broken, _, changed = text_of(site / "index.html").partition("What changed?")
    assert (
        f"beta failed op mm: 40 times its limit, in 1 check of the core suite, since {day[6]}"
        in broken
    )
    assert re.search(f"since {day[6]} gamma no result .* Since {day[5]}", broken)
    assert "alpha" not in broken
    assert f"from 10% of its limit to 70% of its limit on {day[4]}: lasting." in changed
    assert (
        f"(hybrid) went from 2 to 3 ms on {day[4]}: lasting. It came with: new driver 580.2"
        in changed
    )

    past = text_of(site / "pool-alpha.html").partition("Past failures")[2]
    assert f"First seen on {day[2]}, and in 1 run in all. Gone since {day[3]}." in past
    assert "output[3] is 0.5, expected 0.7 Rerun it greenproof run --device" in past
    assert (site / "reproducers/pool-beta/mm-e3b0c442.py").is_file()
    assert not any("<script>alert" in page.read_text() for page in site.glob("*.html"))

    again = fleet.record()
    assert len(data_of(again / "pool-gamma.html")["drift"]["dates"]) == 7


def test_the_weekly_timings_take_the_pools(fleet, root):
    plan = fleet.actions.run("fleet.yml", "plan", **fleet.context())
    timed = json.loads(plan.outputs["timed"])
    assert [job["name"] for job in timed] == ["alpha", "beta", "gamma"]
    assert timed[0]["options"] == f"--device=cpu\n--installed-torch={fleet.folder / 'runner'}"
    used = re.findall(r"matrix\.(\w+)", (root / ".github/workflows/benchmarks.yml").read_text())
    assert set(used) == set(timed[0])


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
