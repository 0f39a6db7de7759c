"""The pools file, a pool's job and the gate."""

import json
import random
import shutil
import sys
from dataclasses import replace
from datetime import timedelta

import pytest

from greenproof import cli
from greenproof.fleet import gate, pools, summary
from greenproof.records import history, margins, receipt, runs, waivers
from greenproof.records.runs import Check
from greenproof.support.errors import CommandError

H100 = '[pools.h100]\nlabels = ["gpu"]\ntarget = "cpu"\nmodel = "H100"\nprofile = "quick"\n'
WAIVER = """[[waiver]]
check = "ops.accuracy[mm-sizes]"
device = "cpu"
torch_version = ">=2"
reason = "known"
link = "https://example.com/1"
"""


@pytest.fixture
def pool(shell):
    def pool(more="", text=H100):
        return pools.load(shell.write("ci/pools.toml", text + more))[0]

    return pool


@pytest.mark.parametrize(
    ("change", "outcome", "reason"),
    [
        ({}, "passed", ""),
        ({"share": 3}, "failed", "core: not conformant: op mm"),
        ({"name": "Stand-in GH100"}, "no result", "Check the runner's labels"),
        ({"selection": "mm"}, "no result", "not a whole run"),
        ({"age": 0.9}, "passed", ""),
        ({"age": 1.1}, "no result", "is not fresh"),
        ({"age": -365}, "no result", "Check the runner's clock"),
        ({"requested_device": "cpu:1"}, "no result", "Is it another pool's?"),
        ({"imports": ["acme"]}, "no result", "--device cpu --import acme, and the pool is of"),
        ({"stopped": "it was interrupted"}, "incomplete", "core: incomplete"),
    ],
)
def test_outcomes(pool, result, save, tmp_path, change, outcome, reason):
    judged = gate.judge(pool(), save(tmp_path, run=result(**change)))
    assert (judged.outcome, bool(gate.exit_code([judged]))) == (outcome, outcome != "passed")
    assert reason in " ".join(judged.reasons)


def test_nothing_short_of_what_the_pool_asks_for_passes(pool, result, save, make_timings, tmp_path):
    save(tmp_path, run=(run := result()))
    full = pool(text=H100.replace("quick", "full"))
    cuda = pool(text=H100.replace('"cpu"', '"cuda"'))
    assert {gate.judge(each, tmp_path).outcome for each in (full, cuda)} == {"no result"}
    assert gate.judge(pool('suites = ["core", "ops"]'), tmp_path).outcome == "incomplete"
    assert gate.judge(pool(), tmp_path, timed=True).reasons == ["timings: none were reported."]
    timings = make_timings(run)
    timings.cases[0].wrong = ["hybrid"]
    save(tmp_path, timings=timings)
    assert {gate.judge(pool(), tmp_path, timed=t).outcome for t in (True, False)} == {"failed"}
    (tmp_path / "timings.json").unlink()
    save(tmp_path, run=replace(run, checks=run.checks[:5]))
    assert gate.judge(pool(), tmp_path).outcome == "incomplete"
    (tmp_path / "run.json").write_text("{")
    assert gate.judge(pool(), tmp_path).outcome == "no result"


@pytest.mark.parametrize(("share", "outcome"), [(3, "passed"), (30, "failed")])
def test_a_baseline_lies_beside_the_pools_file(pool, result, save, tmp_path, share, outcome):
    save(tmp_path / "ci/known", run=result(share=3))
    judged = gate.judge(pool('baseline = "known"'), save(tmp_path, run=result(share=share)))
    assert judged.outcome == outcome


def test_a_pool_that_is_not_required_is_shown_and_decides_nothing(shell, result, save):
    shell.write("greenproof-pools.toml", H100 + H100.replace("h100", "new") + "required = false")
    save(shell.folder / "greenproof-run/h100", run=result())
    save(shell.folder / "greenproof-run/new", run=result(share=3))
    done = shell("fleet", "gate")
    assert (done.code, "| new (not required) | failed |" in done.out) == (0, True)


def test_an_earlier_result_does_not_stand_in_for_a_job_that_gives_none(shell, result, save):
    shell.write("greenproof-pools.toml", H100 + 'python = "false"')
    earlier = save(shell.folder / "greenproof-run/h100", run=result()) / "run.json"
    content = earlier.read_bytes()
    done = shell("fleet", "run", "h100")
    assert (done.code, "Pool h100: no result" in done.out) == (4, True)
    assert (shell("fleet", "gate").code, earlier.read_bytes()) == (4, content)


def test_nor_does_one_that_the_jobs_folder_was_copied_over(shell, result, save):
    shell.write("greenproof-pools.toml", H100 + 'python = "false"')
    earlier = replace(result(), date=f"{history.now() - timedelta(hours=1):{runs.DATE}}")
    gathered = save(shell.folder / "greenproof-run/h100", run=earlier)
    assert shell("fleet", "run", "h100", "--run-id", "18", "--out", "runner").code == 4
    shutil.copytree(shell.folder / "runner/h100", gathered, dirs_exist_ok=True)
    assert shell("fleet", "gate", "--run-id", "18").code == 4


def test_timings_that_the_job_was_to_leave_are_required(pool, result, save, tmp_path):
    receipt.write(tmp_path, "h100", "17", is_timed=True)
    assert gate.judge(pool(), save(tmp_path, run=result()), run_id="17").outcome == "incomplete"


def test_only_what_a_job_replaced_counts(pool, result, save, make_timings, tmp_path):
    save(tmp_path, run=(run := result(0.1)), timings=make_timings(run))
    receipt.write(tmp_path, "h100", "17")
    save(tmp_path, run=result())
    assert gate.judge(pool(), tmp_path, run_id="17").outcome == "passed"
    [reason] = gate.judge(pool(), tmp_path, run_id="17", timed=True).reasons
    assert reason.startswith("timings: the job left only an earlier")


@pytest.mark.parametrize(
    ("of_pool", "run_id", "change", "outcome"),
    [
        ("h100", "17", {"age": 20}, "passed"),
        ("h100", "17", {"age": 40}, "incomplete"),
        ("h100", "17", {"age": -365, "share": 3}, "failed"),
        ("h100", "16", {}, "no result"),
        ("twin", "17", {}, "no result"),
    ],
)
def test_a_result_must_be_this_jobs(pool, result, save, tmp_path, of_pool, run_id, change, outcome):
    receipt.write(tmp_path, of_pool, run_id)
    save(tmp_path, run=result(**change))
    assert gate.judge(pool(), tmp_path, run_id="17").outcome == outcome


@pytest.mark.parametrize("baseline", ["", 'baseline = "known"\n'])
@pytest.mark.parametrize(
    ("of_job", "of_pool", "outcome"),
    [(9, 9, "passed"), (None, 9, "passed"), (9, None, "failed"), (-2, -2, "failed")],
)
def test_only_the_pools_waivers_count_and_as_of_today(
    shell, pool, result, save, tmp_path, baseline, of_job, of_pool, outcome
):
    def waived(name, days_left):
        expires = history.now().date() + timedelta(days=days_left or 0)
        path = shell.write(name, "" if days_left is None else f"{WAIVER}expires = {expires}")
        run = waivers.apply(waivers.read(path), result(age=5, share=3))
        return replace(run, verdict=runs.verdict(run))

    save(tmp_path / "ci/known", run=waived("known.toml", 9))
    waived("ci/own.toml", of_pool)
    receipt.write(tmp_path, "h100", "17")
    save(tmp_path, run=waived("job.toml", of_job))
    judged = gate.judge(pool(baseline + 'waivers = "own.toml"'), tmp_path, run_id="17")
    said = summary.render([judged])
    assert (judged.outcome, "EXPIRED on" in said) == (outcome, of_pool == -2)
    assert ("waived by the job, and not by the pool" in said) == (outcome == "failed")


@pytest.mark.parametrize(
    ("required", "optional", "code"),
    [
        (["skipped"], ["failed"], 4),
        ([], ["no result"], 4),
        ([], ["failed", "passed"], 0),
        (["skipped"], ["passed"], 0),
        (["no result"], ["passed"], 4),
        (["no result", "failed"], [], 1),
    ],
)
def test_the_gate_needs_a_pool_that_passed(pool, result, required, optional, code):
    states = {
        "skipped": {"is_skipped": True},
        "no result": {},
        "passed": {"runs": [result()]},
        "failed": {"runs": [result()], "failures": ["mm"]},
    }
    fleet = [gate.Judged(pool(), **states[each]) for each in required]
    fleet += [gate.Judged(pool("required = false"), **states[each]) for each in optional]
    assert gate.exit_code(fleet) == code
    assert summary.render(fleet).startswith("## Not passed" if code else "## Passed on 1")


def test_a_baseline_excuses_no_gap_and_is_not_the_result_itself(pool, result, save, tmp_path):
    run = result()
    partial = replace(run, checks=run.checks[1:], not_run=[run.checks[0].id], verdict="incomplete")
    known, against = save(tmp_path / "ci/known", run=partial), pool('baseline = "known"')
    assert gate.judge(against, save(tmp_path, run=partial)).outcome == "incomplete"
    assert gate.judge(against, save(known, run=result(share=3))).outcome == "incomplete"


@pytest.mark.parametrize(
    ("label", "is_hosted"),
    [
        *((each, True) for each in ("macos-15-xlarge", "macos-15-intel", "macos-latest-large")),
        *((each, True) for each in ("ubuntu-slim", "ubuntu-24.04-arm", "Ubuntu-latest-8-cores")),
        *((each, False) for each in ("ubuntu", "ubuntu-24.04-gpu", "macos", "self-hosted")),
    ],
)
def test_githubs_own_runners(pool, label, is_hosted):
    assert pool(text=H100.replace("gpu", label)).is_hosted == is_hosted


def test_targets_count_towards_the_limit_on_jobs(shell):
    path = shell.write("p.toml", "".join(H100.replace("h100", f"p{n}") for n in range(256)))
    assert len(pools.load(path)) == 256
    with pytest.raises(CommandError, match="make 257 jobs"):
        pools.load(path, "cpu")


def test_another_ci_runs_result_does_not_count(shell, result, save):
    shell.write("greenproof-pools.toml", H100)
    save(shell.folder / "greenproof-run/h100", run=result())
    shell.write("greenproof-run/h100/run-id.txt", "16")
    assert [shell("fleet", "gate", "--run-id", each).code for each in ("16", "17")] == [0, 4]


def test_a_fork_passes_on_the_hosted_pools_and_the_headline_names_the_others(shell, result, save):
    hosted = H100.replace("h100", "free").replace("gpu", "ubuntu-24.04")
    shell.write("greenproof-pools.toml", H100 + hosted)
    save(shell.folder / "greenproof-run/free", run=result())
    done = shell("fleet", "gate", "--trusted", "false")
    assert done.code == 0
    assert done.out.startswith("## Passed on 1 of 2 pools. SKIPPED, and so not judged: h100")


def test_a_software_driver_does_not_pass_for_a_gpu(pool, result, save, tmp_path):
    save(tmp_path, run=result(name="llvmpipe on an H100 runner"))
    outcomes = [gate.judge(pool(more), tmp_path).outcome for more in ("", "hardware = false")]
    assert outcomes == ["no result", "passed"]


def test_a_baseline_excuses_its_own_wrong_timings(pool, result, save, make_timings, tmp_path):
    timings = make_timings(run := result())
    timings.cases[0].wrong = ["lstsq"]
    for folder in (tmp_path, tmp_path / "ci/known"):
        save(folder, run=run, timings=timings)
    assert gate.judge(pool('baseline = "known"'), tmp_path, timed=True).outcome == "passed"
    assert gate.judge(pool('timings = "none"'), tmp_path).outcome == "failed"
    save(tmp_path, timings=replace(timings, cases=[]))
    assert gate.judge(pool(), tmp_path, timed=True).reasons == ["timings: nothing was timed."]
    save(tmp_path, timings=replace(make_timings(run), partial=True))
    assert gate.judge(pool(), tmp_path, timed=True).reasons == [
        "timings: an interruption or an error cut them short."
    ]


def test_a_job_hands_its_pool_to_the_run(shell):
    shell.stand_in("python", 'shift 3; echo "$@" >> asked')
    keys = 'python = "bin/python"\nwaivers = "w.toml"\nbaseline = "old"\ntimings = "quick"\n'
    keys += 'device = "cpu:0"\nimports = ["acme"]\nsuites = ["core", "ops"]'
    shell.write("greenproof-pools.toml", H100 + keys)
    shell("fleet", "run", "h100", "--timings", "--out", "out")
    device, rest = "--device=cpu:0 --import=acme", "--profile=quick --vendor=cpu --waivers=w.toml"
    assert (shell.folder / "asked").read_text().splitlines() == [
        f"run {device} --suite=core {rest} --baseline=old --out=out/h100",
        f"run {device} --suite=ops {rest} --baseline=old/ops --out=out/h100/ops",
        f"bench {device} --quick --out=out/h100",
    ]


@pytest.mark.slow
def test_a_real_pool_from_its_job_to_its_page(shell):
    text = H100.replace('"cpu"', '"sim-mps"').replace('model = "H100"', "")
    shell.write("greenproof-pools.toml", f"{text}python = {json.dumps(sys.executable)}")
    assert shell("fleet", "run", "h100", "--timings").code == 0
    assert shell("fleet", "gate", "--timings", "--record", "history").code == 0
    assert shell("dashboard", "--history", "history").code == 0
    assert ">emulated<" in (shell.folder / "greenproof-site/index.html").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "pools is missing"),
        ("[pools]", "needs 1 to 256 tables"),
        (H100 + "requierd = true", "the nearest valid one is 'required'"),
        (H100 + "suites = []", "each need an entry"),
        (H100 + 'suites = ["all"]', "'core' or 'ops' or 'models'"),
        (H100 + 'python = "p"\nimage = "cpu"', "give only one"),
        (H100 + 'image = "cdua"', "did you mean cuda"),
        (H100 + 'image = "rocm"', "no image rocm for the target cpu"),
        (H100.replace('"cpu"', '"sim"') + 'python = "p"', "unknown target 'sim'"),
        (H100 + 'waivers = "absent.toml"', "cannot read absent.toml"),
        (H100 + 'baseline = "absent"', "there is no absent/run.json"),
        (H100.replace('"cpu"', '"auto"'), "unknown target 'auto'"),
        (H100.replace("h100", '"../x"'), "must be up to 60 lower-case"),
        (H100.replace('["gpu"]', '"gpu"'), "it must be a list"),
    ],
)
def test_a_bad_pools_file_is_refused_before_any_job(shell, monkeypatch, capsys, text, message):
    monkeypatch.chdir(shell.write("greenproof-pools.toml", text).parent)
    assert cli.main(["fleet", "plan"]) == 2
    said = capsys.readouterr()
    assert (said.out, message in said.err) == ("", True), said.err


def test_targets_of_the_matrix_are_pools_too(shell):
    done = shell("fleet", "plan", "--targets", "always CUDA, cuda126", "--trusted", "false")
    jobs, _, skipped = (line.partition("=")[2] for line in done.out.splitlines())
    assert [job["name"] for job in json.loads(jobs)] == ["cpu", "vulkan", "sim-cuda", "sim-mps"]
    assert skipped == "cuda cuda126"


def test_repeated_targets_add_up(shell):
    together = shell("fleet", "plan", "--targets", "cuda cpu")
    assert shell("fleet", "plan", "--targets", "cuda", "--targets", "cpu").out == together.out


def test_the_example_is_a_valid_fleet(shell, root):
    done = shell("fleet", "plan", "--pools", root / "examples/greenproof-pools.toml")
    assert (done.code, done.out.count('"shard"')) == (0, 3)


def test_a_margin_never_makes_a_miss_look_like_a_pass():
    draw = random.Random(0)
    for _ in range(500):
        measured = draw.choice([0, 1, 1 + 1e-9, draw.lognormvariate(0, 3), runs.UNBOUNDED, None])
        limit = None if measured is None else draw.choice([0, 1])
        check = Check("ops.accuracy[mm-sizes]", "1.2", "error", measured, limit)
        if measured is not None:
            check.status = "fail" if check.exceeds else "pass"
        others = [Check("ops.accuracy[mm-values]", "1.2", "pass", 0.5, 1)]
        assert (margins.by_requirement([check, *others])["1.2"]["mm"] > 1) == check.failed


def test_a_requirement_with_a_check_left_out_does_not_pass(result):
    run = result()
    first, *rest = run.checks
    assert margins.standings(run)[first.requirement] == "pass"
    partial = replace(run, checks=rest, not_run=[first.id])
    assert margins.standings(partial)[first.requirement] == "incomplete"


def test_an_emulators_timings_are_not_kept(result, make_timings):
    timings = make_timings(run := result())
    assert history.point("p", [run], timings, outcome="passed").seconds
    timings.device = replace(timings.device, emulated=True)
    assert not history.point("p", [run], timings, outcome="passed").seconds


def test_the_stored_samples_open(stored):
    [(name, [point])] = history.read(stored / "format-1/history")
    assert (name, point.outcome, point.suites["core"].margins["1.2"]["mm"] < 1) == (
        "cpu",
        "passed",
        True,
    )
    assert [pool.model for pool in pools.load(stored / "format-1/pools.toml")] == [
        "H100",
        "A100",
        "",
    ]
    job = receipt.read(stored / "format-1")
    assert (job.pool, job.run_id, len(job.earlier)) == ("cpu", "17", 2)
    with pytest.raises(CommandError, match="no folder"):
        list(history.read(stored / "absent"))


def test_a_job_replaces_no_other_programs_file(tmp_path):
    for _ in range(2):
        receipt.write(tmp_path, "cpu", "1")
    (tmp_path / receipt.FILE).write_text('{"pool": "cpu", "owner": "me"}')
    with pytest.raises(CommandError, match="is not greenproof's"):
        receipt.write(tmp_path, "cpu", "2")
