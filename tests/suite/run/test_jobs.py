"""Several workers give what one gives."""

import pytest

from greenproof.run.schedule import FinishedCheck, Planned, Schedule
from greenproof.support import resources

FEW = " or ".join(f"accuracy[{op}-" for op in ("neg", "cos", "sin", "sqrt", "mm"))
# Each worker leaves its mark, and none goes on until there are two.
MEETING = """
import time

def meet(op, *args, **kwargs):
    Path(f"worker-{os.getpid()}").touch()
    deadline = time.monotonic() + 60
    while len([*Path().glob("worker-*")]) < int(os.environ["JOBS"]) and time.monotonic() < deadline:
        time.sleep(0.05)
    return op(*args, **kwargs)

interceptors.update(neg=meet, sin=meet, sqrt=meet)
"""
FAULTS = """
import itertools
calls = itertools.count()

def mm(op, a, b, **kwargs):
    return op(a, b, **kwargs).mul_(1.001 if len(a) > 100 else 1)

def cos(op, x, **kwargs):
    if not x.is_contiguous():
        os.abort()
    return op(x, **kwargs)

interceptors.update(mm=mm, cos=cos)
"""
EXCLUSIVE = """
import fcntl
lock = open("device.lock", "w")
try:
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
except OSError:
    {refusal}
"""
SHORT_OF_MEMORY = """
def cos(op, x, **kwargs):
    if not Path("was-short").exists():
        Path("was-short").touch()
        raise torch.OutOfMemoryError("tried to allocate 80 GiB")
    return op(x, **kwargs)

interceptors.update(cos=cos)
"""


def outcome(done):
    checks = [check | {"seconds": 0, "output": ""} for check in done.run["checks"]]
    return done.code, checks, *map(done.run.get, ("verdict", "observed", "not_run", "stopped"))


@pytest.mark.slow
def test_one_and_two_jobs_give_equal_results_on_the_cpu(shell):
    chosen = f"{FEW} or solvers.accuracy or repeated"
    one, two = (
        outcome(shell("run", "--device", "cpu", "-k", chosen, "--jobs", jobs)) for jobs in "12"
    )
    assert (one, len(one[1]) > 20) == (two, True)


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--fail-fast",)], ids=["whole", "fail-fast"])
def test_one_and_two_jobs_give_equal_results_on_a_faulty_device(acme, shell, options):
    one, two = (
        outcome(acme(FAULTS + MEETING, "-k", FEW, "--jobs", jobs, *options, JOBS=jobs))
        for jobs in "12"
    )
    assert one == two
    found = {(c["status"], c["cause"]) for c in one[1] if c["status"] != "pass"}
    assert found == {("error", "cos"), *([] if options else [("fail", "mm")])}


@pytest.mark.parametrize(
    "refusal",
    [
        "raise RuntimeError('the device is busy')",
        pytest.param("os.abort()", marks=pytest.mark.slow),
    ],
)
def test_a_device_that_one_process_holds_is_judged_by_that_one(acme, refusal):
    slow = "import time\ninterceptors['neg'] = lambda op, *a, **k: time.sleep(0.03) or op(*a, **k)"
    done = acme(EXCLUSIVE.format(refusal=refusal) + slow, "-k", FEW, "--jobs", "2")
    assert (set(done.statuses.values()), done.run.get("stopped")) == ({"pass"}, None)
    assert "going on with 1 worker" in done.err


def test_a_check_that_lacked_memory_in_company_is_repeated_alone(acme):
    done = acme(SHORT_OF_MEMORY, "-k", FEW, "--jobs", "2")
    assert (set(done.statuses.values()), "REPEATED ALONE: 1 check" in done.out) == ({"pass"}, True)


@pytest.mark.parametrize("jobs", ["-1", "two", "1.5", "65"])
def test_a_bad_number_of_jobs_is_refused(shell, jobs):
    done = shell("run", "--device", "cpu", "-k", "accuracy[neg-", f"--jobs={jobs}")
    assert (done.code, "--jobs" in done.err) == (2, True)


@pytest.mark.parametrize(
    ("cores", "checks", "gibibytes", "jobs"),
    [
        (64, 900, [99, 80], 8),
        (2, 900, [99], 2),
        (64, 25, [], 2),
        (64, 900, [99, 7], 2),
        (8, 9, [1], 1),
    ],
)
def test_the_default_suits_the_cores_the_checks_and_the_memory(
    monkeypatch, tmp_path, cores, checks, gibibytes, jobs
):
    monkeypatch.setattr(resources, "_CGROUP", tmp_path)
    monkeypatch.setattr(resources, "cores", lambda: cores)
    assert resources.suitable_jobs(checks, [each * 2**30 for each in gibibytes]) == jobs


def test_a_container_gets_what_it_is_granted(monkeypatch, tmp_path):
    monkeypatch.setattr(resources, "_CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    (tmp_path / "cpu.max").write_text("350000 100000\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert resources.suitable_jobs(900, []) == 4
    (tmp_path / "memory.max").write_text(f"{7 * 2**30}\n")
    assert resources.suitable_jobs(900, []) == 2


def test_the_checks_of_a_group_never_run_side_by_side(make_run):
    first, second = make_run().checks
    schedule = Schedule([Planned(each, "1.2", None, "mm") for each in (first.id, second.id)])
    assert (schedule.take([]).id, schedule.take(["mm"])) == (first.id, None)
    schedule.finish(FinishedCheck(second))
    assert schedule.release() is None
    schedule.finish(FinishedCheck(first))
    assert [schedule.release().check, schedule.release().check] == [first, second]
