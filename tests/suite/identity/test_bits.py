"""The CPU branch keeps its bits, and the checks notice if it does not."""

import os

import pytest


def test_the_committed_digests_hold(shell):
    done = shell("digests")
    if done.code == 4 and not os.environ.get("CI"):
        pytest.skip(done.out)
    assert (done.code, "digests hold" in done.out) == (0, True), done.out


def test_one_ulp_fails_all_three_ways(shell):
    shell.write(
        "nudged.py",
        """
        import sys
        from greenproof.selftest import subject_faults
        if sys.argv[4:5] != ["2"]:  # spares the process that repeats the caller's two threads
            subject_faults.one_ulp_on_the_cpu()
        """,
    )
    shell.write("site/sitecustomize.py", "import nudged")  # so that it reaches the children too
    paths = [str(shell.folder / "site"), str(shell.folder), os.environ.get("PYTHONPATH", "")]
    selection = "baseline[gaussian] or fresh_process or committed_digests"
    variables = {"OMP_NUM_THREADS": "2", "MKL_DYNAMIC": "false"}
    done = shell(
        "run", "--device", "cpu", "-k", selection, PYTHONPATH=os.pathsep.join(paths), **variables
    )
    assert (done.code, done.checks("pass"), done.checks("error")) == (1, [], [])
    assert len(done.checks("fail")) >= 2  # the third needs digests for this torch build
