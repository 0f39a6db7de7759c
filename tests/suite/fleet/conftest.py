"""A scratch fleet, run by the workflows' own shell steps. Runners and actions are stand-ins."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

import pytest
import yaml

from greenproof.records import audit, history, runs
from greenproof.records.runs import DATE

ROOT = Path(__file__).parents[3]
POOL = """
[pools.{name}]
labels = ["self-hosted", "{name}"]
target = "cpu"
model = "{model}"
profile = "quick"
python = "{python}"
shards = {shards}
"""
MODELS = {"alpha": "H100", "beta": "A100", "gamma": "L4"}
SHARDS = {"alpha": 1, "beta": 2, "gamma": 1}
REPRODUCER = "reproducers/mm-e3b0c442.py"
# In place of a Python with torch: it copies what the test has laid out for its pool. That is of
# an earlier day, so the job's start is moved to that day too.
RUNNER = """#!/bin/sh
for word; do case $word in --out=*) out=${word#--out=};; esac; done
case $4 in run) file=run.json;; bench) file=timings.json;; esac
laid_out=$(dirname "$0")/results/$POOL/${SHARD%/*}
mkdir -p "$out" && cp "$laid_out/$file" "$out" && cp -r "$laid_out/reproducers" "$out"
day=$(grep -m1 '^ "date"' "$laid_out/run.json" | cut -d'"' -f4)
job=$(sed '/"started"/s/20.*Z/'"$day/" "$out/job.json") && echo "$job" > "$out/job.json"
"""


def git(folder, *words):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *who, *words], cwd=folder, text=True).strip()


@dataclass
class Job:
    succeeded: bool
    outputs: dict
    summary: str
    log: str
    workspace: Path


class Actions:
    """As much of GitHub Actions as these workflows use. An unknown expression is an error."""

    def __init__(self, folder, repository):
        self.folder, self.repository, self.jobs = folder, repository, 0
        self.start_run({})

    def start_run(self, context):
        self.artifacts, self.context, self.run_id = {}, context, str(self.jobs)

    def evaluate(self, value, context):
        return re.sub(r"\$\{\{ (.*?) \}\}", lambda found: context[found[1]], str(value))

    def use(self, action, given, workspace):
        if action == "actions/checkout" and "path" in given:
            (workspace / given["path"]).symlink_to(ROOT)
        elif action == "actions/checkout":
            git(self.folder, "clone", "--quiet", self.repository, workspace)
        elif action in ("actions/upload-artifact", "actions/upload-pages-artifact"):
            if (workspace / given["path"]).exists():
                self.artifacts[given["name"]] = workspace / given["path"]
        else:
            assert action == "actions/download-artifact"
            assert "name" in given or given["merge-multiple"] == "True"
            for name, source in self.artifacts.items():
                if Path(name).match(given.get("name") or given["pattern"]):
                    shutil.copytree(source, workspace / given["path"], dirs_exist_ok=True)

    def run(self, workflow, name, **more):
        self.jobs += 1
        whole = yaml.safe_load((ROOT / ".github/workflows" / workflow).read_text())
        job, context = whole["jobs"][name], self.context | more
        workspace, files = self.folder / f"job-{self.jobs}", self.folder / f"files-{self.jobs}"
        files.mkdir()
        places = {f"GITHUB_{each}": files / each for each in ("OUTPUT", "STEP_SUMMARY", "PATH")}
        for place in places.values():
            place.touch()
        succeeded, log = True, ""
        for step in job["steps"]:
            condition = step.get("if")
            is_due = condition == "${{ !cancelled() }}" or (
                succeeded and (condition is None or context[condition])
            )
            if not is_due or step.get("name") == "Install the dashboard's libraries":
                continue
            if "uses" in step:
                given = {k: v for k, v in step["with"].items() if k not in ("repository", "ref")}
                given = {key: self.evaluate(value, context) for key, value in given.items()}
                self.use(step["uses"].partition("@")[0], given, workspace)
                continue
            variables = whole.get("env", {}) | job.get("env", {}) | step.get("env", {})
            variables = {key: self.evaluate(value, context) for key, value in variables.items()}
            variables |= {key: str(place) for key, place in places.items()}
            variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
            variables["GITHUB_RUN_ID"] = self.run_id
            variables["GITHUB_SHA"] = git(self.repository, "rev-parse", "main")
            done = subprocess.run(
                ["bash", "-e", "-c", step["run"]],
                cwd=workspace if workspace.exists() else files,
                env=os.environ | variables,
                capture_output=True,
                text=True,
            )
            succeeded, log = succeeded and not done.returncode, log + done.stdout + done.stderr
        assert "Traceback" not in log, log
        lines = places["GITHUB_OUTPUT"].read_text().splitlines()
        summary = places["GITHUB_STEP_SUMMARY"].read_text()
        return Job(succeeded, dict(line.split("=", 1) for line in lines), summary, log, workspace)


class Fleet:
    def __init__(self, folder, result, make_timings, save, split):
        self.split = split
        self.folder, self.result, self.make_timings, self.save = folder, result, make_timings, save
        (runner := folder / "runner").write_text(RUNNER)
        runner.chmod(0o755)
        (repository := folder / "theirs").mkdir()
        pools = (
            POOL.format(name=n, model=MODELS[n], python=runner, shards=SHARDS[n]) for n in MODELS
        )
        (repository / "greenproof-pools.toml").write_text("".join(pools))
        git(repository, "init", "--quiet", "--initial-branch=main")
        git(repository, "add", ".")
        git(repository, "commit", "--quiet", "--message=Add the pools")
        self.actions = Actions(folder, repository)

    def context(self, trusted=True):
        inputs = {"pools": "greenproof-pools.toml", "targets": "", "timings": "true"}
        return {f"inputs.{k}": v for k, v in inputs.items()} | {self._trust(): str(trusted).lower()}

    def judge(self, day, *, silent=(), trusted=True, **by_pool):
        """fleet.yml. Returns its gate."""
        (actions := self.actions).start_run(self.context(trusted))
        plan = actions.run("fleet.yml", "plan")
        for entry in json.loads(plan.outputs["jobs"]):
            if (name := entry["name"]) in silent:
                continue
            run = self.result(
                **{"age": 8 - day, "name": f"Stand-in {MODELS[name]}"} | by_pool.get(name, {})
            )
            medium = 3 if run.device.facts["driver"] == "580.2" else 2
            timings = self.make_timings(run, step={"small": 1, "medium": medium}, solve={"32": 0.9})
            number = int(entry["shard"].partition("/")[0])
            run = self.split(run, SHARDS[name])[number - 1] if SHARDS[name] > 1 else run
            laid_out = self.save(self.folder / f"results/{name}/{number}", run=run, timings=timings)
            (laid_out / "reproducers").mkdir(exist_ok=True)
            (laid_out / REPRODUCER).write_text("")
            matrix = {f"matrix.{key}": str(value) for key, value in entry.items()}
            job = actions.run("fleet.yml", "pool", **matrix)
            assert job.succeeded == (run.verdict != "not-conformant"), job.log
        needs = {
            "needs.plan.outputs.skipped": plan.outputs["skipped"],
            "needs.plan.outputs.skipped != ''": plan.outputs["skipped"],
        }
        return actions.run("fleet.yml", "gate", **needs)

    @staticmethod
    def _trust():
        text = (ROOT / ".github/workflows/fleet.yml").read_text()
        return re.search(r"TRUSTED: \$\{\{ (.*) \}\}", text)[1]

    def record(self):
        """history.yml, after `judge`. Returns the site."""
        given = {"inputs.record": True, "inputs.results": "", "inputs.asv": "", "github.token": ""}
        given["github.run_attempt"] = "1"
        job = self.actions.run("history.yml", "record", **given)
        assert job.succeeded, job.log
        return self.actions.artifacts["github-pages-1"]


@pytest.fixture
def result(whole_run):
    """A whole run of `age` days ago on a stand-in device, where mm uses `share` of its limit."""
    now = history.now()

    def result(age=0, name="Stand-in H100", driver="550.1", share=0.1, **fields):
        status = "pass" if share <= 1 else "fail"
        change = {"measured": share, "status": status}
        if share > 1:
            detail = f"aten.mm.default({'float32[64, 64], ' * 20}): output[3] is 0.5, expected 0.7"
            change |= {"cause": "mm", "detail": detail, "reproducer": REPRODUCER}
        date = f"{now - timedelta(days=age):{DATE}}"
        run = whole_run({"ops.accuracy[mm-sizes]": change}, name=name, date=date, **fields)
        run = replace(run, device=replace(run.device, facts={"driver": driver}))
        assert not audit.objections(run, runs.manifest_of(run))
        return run

    return result


@pytest.fixture
def fleet(tmp_path, result, make_timings, save, split):
    return Fleet(tmp_path, result, make_timings, save, split)


@pytest.fixture
def week(fleet, hostile):
    """alpha fails on day 2, recovers, and gets a slower, coarser driver on day 4.

    beta, in two shards, fails from day 6. gamma is silent from day 5.
    """
    gates = []
    for day in range(1, 8):
        alpha = (
            {"driver": "580.2", "share": 0.7} if day >= 4 else {"share": 900 if day == 2 else 0.1}
        )
        beta = {"name": f"A100 {hostile}", "driver": f"{day // 2} {hostile}"}
        beta["share"] = 40 if day >= 6 else 0.2
        gates.append(fleet.judge(day, alpha=alpha, beta=beta, silent=["gamma"] * (day >= 5)))
        site = fleet.record()
    return gates, site
