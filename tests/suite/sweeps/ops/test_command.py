"""`run --suite`: wrong, missing and imprecise ops, from run.json to the report."""

import datetime
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from greenproof import cli, submission
from greenproof.records import audit, manifest, runs, specification, view, waivers
from greenproof.records.runs import Check, Suite, Waiver
from greenproof.run import runner

HALF_BUILT = """
def gelu(op, x, **kwargs):
    if x.dtype == torch.bfloat16:
        raise RuntimeError('"gelu" not implemented for BFloat16')
    return op(x, **kwargs)

def atan(op, x, **kwargs):
    if not x.numel():
        raise RuntimeError("invalid launch configuration")
    y = op(x, **kwargs)
    return y.add_(1) if x.dtype == torch.float16 and x.ndim == 4 else y

def exp2(op, x, **kwargs):
    return op(x, **kwargs).mul_(1 + 2e-6)

def elu(op, x, *args, **kwargs):
    return op(x, *args, **kwargs).mul_(1 + (x.dtype == torch.float16))

def mul(op, a, b, **kwargs):
    if a.dtype == torch.bool and getattr(b, "ndim", 1) == 0:
        raise RuntimeError("Expected all tensors to be on the same device")
    return op(a, b, **kwargs)

interceptors.update(elu=elu, mul=mul)
interceptors.update(gelu=gelu, atan=atan, atan_=atan, exp2=exp2)
"""


def test_wrong_missing_and_imprecise_ops_are_told_apart(acme, shell):
    chosen = [
        "[gelu-bfloat16",
        "[atan-float16",
        "[atan-bfloat16",
        "[exp2-float32",
        "[elu-float32",
        "[elu-float16",
        "[mul.Tensor-bool",
    ]
    done = acme(
        HALF_BUILT,
        *("--suite", "ops", "-k", " or ".join(chosen)),
        personality="missing_ops=frozenset({'elu_backward'})",
    )
    found = {c["id"][14:-1]: (c["status"], c["cause"]) for c in done.run["checks"]}
    assert found == {
        "gelu-bfloat16": ("missing", "gelu"),
        "elu-float32": ("missing", "elu_backward"),
        "elu-float16": ("fail", "elu"),  # nor does its missing backward op
        "mul.Tensor-bool": ("error", "mul"),
        "atan-float16": ("fail", "atan"),  # the error on an empty tensor does not hide it
        "atan-bfloat16": ("error", "atan"),
        "exp2-float32": ("warn", "exp2"),
    }
    assert {op["name"]: op["types"] for op in done.run["missing_ops"]} == {
        "gelu": ["bfloat16"],
        "elu_backward": ["float32"],
    }
    assert (done.code, done.run["covers"], done.run.get("objections")) == (1, "ops", None)
    assert "all 0/1/0/1 0/0/2/0 0/0/1/1 0/0/1/0" in " ".join(done.out.split())
    assert "for the ops suite" in done.out
    assert "greenproof run --device acme --import plug_in --suite ops -k" in done.out
    [script] = done.folder.glob("reproducers/atan-*.py")
    assert shell.python(script).code == 1
    junit = ElementTree.parse(done.folder / "junit.xml").find("testsuite").attrib
    assert (junit["failures"], junit["errors"]) == ("3", "2")


@pytest.fixture
def ops_run(make_run):
    known = manifest.load(specification.VERSION, "ops")

    def ops_run(changes=None, **fields):
        entries = known.of_profile("quick").values()
        checks = [Check(e.id, e.requirement, "pass", 0.5, 1) for e in entries]
        checks = [replace(check, **(changes or {}).get(check.id, {})) for check in checks]
        run = make_run(checks=checks, covers="ops", suite=Suite("0", limits=known.limits))
        return replace(run, missing_ops=runs.missing_ops(run), **fields)

    return ops_run


MISSING = {"status": "missing", "missing": True, "cause": "gelu", "measured": None, "limit": None}


@pytest.mark.parametrize(
    ("check", "change", "verdict"),
    [
        ("accuracy[gelu-float32]", MISSING, "not-conformant"),
        ("accuracy[gelu-float16]", MISSING, "conformant"),
        ("accuracy[gelu-float16]", MISSING | {"measured": 9, "limit": 1}, "not-conformant"),
        ("accuracy[gelu-float16]", MISSING | {"missing": None}, "incomplete"),
        ("accuracy[gelu-float16]", {"status": "fail", "measured": 9}, "not-conformant"),
        ("accuracy[gelu-float32]", {"status": "warn", "measured": 9}, "conformant"),
        ("accuracy[gelu-float32]", {"status": "unsupported", "measured": None}, "incomplete"),
        ("upstream[gelu-strided-out]", {"status": "warn", "measured": 9}, "conformant"),
    ],
)
def test_the_verdict(ops_run, check, change, verdict):
    assert audit.judged(ops_run({f"aten.{check}": change})).verdict == verdict


def test_a_verdict_cannot_be_passed_off_as_another_suites(ops_run, whole_run):
    runs_ = ops_run(covers="models"), replace(whole_run(), covers="ops")
    assert [audit.judged(run).verdict for run in runs_] == ["incomplete"] * 2
    hidden = replace(ops_run({"aten.accuracy[gelu-float16]": MISSING}), missing_ops=[])
    assert audit.judged(hidden).verdict == "incomplete"


def waiver(check):
    expires = datetime.date(2026, 6, 1)
    scope = {"device": "cpu", "torch_version": ">=2"}
    return Waiver(check=check, reason="Due", link="https://example.com", expires=expires, **scope)


def test_a_missing_op_can_be_waived_and_stays_missing_in_the_scorecard(ops_run):
    ours, cores, nobodys = map(waiver, ["aten.accuracy[gelu-*]", "ops.accuracy[cos-*]", "x"])
    assert waivers.for_suite([ours, cores, nobodys], "ops") == (ours, nobodys)
    run = waivers.apply([ours], ops_run({"aten.accuracy[gelu-float32]": MISSING}))
    run = audit.judged(replace(run, verdict=runs.verdict(run)))
    assert run.verdict == "conformant-with-waivers"
    assert view.of(run).scorecard[-1][1].endswith("/0/0/1")
    assert [c.status for c in waivers.apply([], run).checks if c.missing] == ["missing"]


def test_each_suite_is_packed_verified_and_reported_on_its_own(ops_run, whole_run, save, shell):
    save(shell.folder / "core", run=whole_run())
    save(shell.folder / "ops", run=ops_run({"aten.accuracy[gelu-float16]": MISSING}))
    submission.pack(shell.folder / "ops", shell.folder / "ops.zip")
    verified = submission.verify(shell.folder / "ops.zip")
    assert (verified.code, verified.render().endswith("for the ops suite")) == (0, True)
    assert "<h2>Scorecard</h2>" in verified.page()
    assert shell("report", "--add", "ops", "--require", "cpu").code == 4
    assert shell("report", "--add", "ops", "core", "--require", "cpu").code == 0
    report = (shell.folder / "REPORT.md").read_text()
    assert all(f"| {suite} | hardware | conformant " in report for suite in ("core", "ops"))
    assert "one suite" in shell("compare", "core", "ops").err


@pytest.mark.parametrize(
    ("verdicts", "code"),
    [
        (["conformant", "conformant-with-waivers", "conformant", "conformant"], 0),
        (["conformant", "conformant", "conformant", "incomplete"], 4),
        (["incomplete", "conformant", "not-conformant", "conformant"], 1),
    ],
)
def test_all_suites_exit_with_the_worst_verdict(make_run, monkeypatch, verdicts, code):
    folders, asked = {}, []

    def run(settings, options):
        asked.append(settings.device)
        folders[settings.suite] = options.out.as_posix()
        return replace(make_run(), verdict=verdicts[len(folders) - 1])

    monkeypatch.setattr(runner, "run", run)
    monkeypatch.setattr(cli.judging, "require_model_libraries", lambda: None)
    arguments = cli.parse(["run", "--suite", "all", "--out", "o"])
    assert arguments.handler(arguments) == code
    assert folders == {"core": "o", "ops": "o/ops", "models": "o/models", "compiled": "o/compiled"}
    assert asked == ["auto", *["cpu"] * 3]  # lest the CPU answer for a device that has vanished


@pytest.mark.parametrize("suite", ["models", "all"])
def test_without_the_extra_it_says_what_to_install(shell, suite):
    code = "import sys; sys.modules['peft'] = None; from greenproof.cli import main; exit(main())"
    done = shell.python("-c", code, "run", "--suite", suite)
    assert (done.code, "pip install '.[models]'" in done.err) == (2, True)
    assert not done.folder.exists()


def test_the_core_suite_does_not_load_the_table(acme):
    code = """
    import sys
    def cos(op, *args, **kwargs):
        assert not {"greenproof.sweeps.ops.table", "transformers"} & sys.modules.keys()
        return op(*args, **kwargs)
    interceptors["cos"] = cos
    """
    assert set(acme(code, "-k", "[cos-values]").statuses.values()) == {"pass"}


@pytest.mark.slow
def test_a_baseline_notices_a_new_fault_behind_a_known_one(acme, shell):
    forward = "interceptors['silu'] = lambda op, x, **out: op(x, **out).mul_(9)"
    both = f"{forward}; interceptors['silu_backward'] = lambda op, *a: op(*a).mul_(1.001)"
    options = "--suite", "ops", "-k", "accuracy[silu-float64]"
    acme(forward, *options, "--out", "old")
    done = acme(both, *options, "--baseline", "old")
    assert (done.code, "also wrong: silu_backward" in done.out) == (1, True)
