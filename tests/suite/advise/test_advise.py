"""`greenproof advise`."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from greenfit import solvers
from greenproof import cli, problems
from greenproof.advise import findings, inputs, trial
from greenproof.advise.findings import Findings, Interval, Solver
from greenproof.advise.oracle import Oracle
from greenproof.oracles import readout
from greenproof.records.runs import Device
from greenproof.support.commands import exit_code

PHI, Y, _ = problems.solve_case(problems.SolveShape(600, 24, 2), 0)


@pytest.fixture
def advise(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trial, "_SECONDS", 0)
    np.save("phi.npy", PHI), np.save("y.npy", Y)

    def advise(*words):
        arguments = cli.parse(["advise", "--device", "cpu", *words])
        return exit_code(lambda: arguments.handler(arguments)), *capsys.readouterr()

    return advise


@pytest.mark.parametrize("shape", [(600, 24, 2), (7, 33, 1), (90, 8, 40)])
def test_its_oracle_agrees_with_the_suites(monkeypatch, shape):
    monkeypatch.setattr(inputs, "_BLOCK", 500)
    case = problems.solve_case(problems.SolveShape(*shape, l2=1e-7), 0)
    assert max(Oracle(*case).errors(readout.solve(*case).weights)) < 1e-8


SAVED = {
    "a.npy": lambda path: np.save(path, np.asfortranarray(PHI.double())),
    "b.npy": lambda path: np.save(path, PHI.numpy().astype(">f4")),
    "c.pt": lambda path: torch.save(torch.nn.Parameter(PHI.T.contiguous().T), path),
    "legacy.pt": lambda path: torch.save(PHI, path, _use_new_zipfile_serialization=False),
    "protocol-3.pt": lambda path: torch.save(PHI, path, pickle_protocol=3),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name):
    SAVED[name](path := tmp_path / name)
    assert torch.equal(inputs.as_floats("--phi", inputs.mapped("--phi", path)).float(), PHI)


@pytest.mark.parametrize("name", ["uint16", "uint32", "uint64", "int8", "float8_e4m3fn", "float64"])
def test_every_real_type_is_read(tmp_path, name):
    numbers = torch.arange(12.0).reshape(4, 3)
    torch.save(numbers.to(getattr(torch, name)), path := tmp_path / "phi.pt")
    assert inputs.as_floats("--phi", inputs.mapped("--phi", path)).tolist() == numbers.tolist()


def test_float64_is_judged_as_it_was_saved(advise):
    np.save("phi.npy", np.c_[np.ones(600), 1 + 1e-6 * PHI[:, 0].double().numpy()])
    found = json.loads(advise("--phi", "phi.npy", "--y", "y.npy", "--l2", "0", "--json")[1])
    # A step takes float32, whose rounding of these features moves the weights.
    assert (found["recommendation"]["in_a_step"], found["solvers"][0]["weight_error"] < 1e-4) == (
        None,
        True,
    )


def test_a_step_is_advised_only_where_its_own_error_is_small(advise):
    draw = np.random.default_rng(4)
    x = draw.normal(size=(2000, 5))
    np.save("y.npy", (x @ draw.normal(size=5) + draw.normal(size=2000)).astype("f4"))
    np.save("phi.npy", np.c_[x, x[:, 0]].astype("f4"))
    found = json.loads(advise("--phi", "phi.npy", "--y", "y.npy", "--l2", "3e-7", "--json")[1])
    errors = {each["name"]: each["step_error"] for each in found["solvers"]}
    assert (errors["hybrid"], errors["device64"] < 1e-6) == (None, True)
    assert errors[found["recommendation"]["in_a_step"]] <= 1e-4


def test_a_wrong_step_is_not_advised_whatever_its_flag_says(advise, monkeypatch):
    for name, step in list(solvers.SOLVERS.items())[1:]:
        monkeypatch.setitem(solvers.SOLVERS, name, lambda a, b, l2, step=step: step(a, b, 2 * l2))
    monkeypatch.setattr(trial, "_STEP_ELEMENTS", 24 * 300)
    found = json.loads(advise("--phi", "phi.npy", "--y", "y.npy", "--json")[1])
    assert (found["step_rows"], found["recommendation"]["in_a_step"]) == (300, "lstsq")


def test_weights_that_are_not_numbers_are_not_accurate():
    assert min(Oracle(PHI, Y, 1e-3).errors(torch.full((24, 2), torch.nan))) > 1


def test_on_a_hard_problem_only_an_accurate_solver_is_advised(advise):
    code, out, _ = advise("--phi", "phi.npy", "--y", "y.npy", "--l2", "1e-3", "--json")
    easy = json.loads(out)
    assert (code, all(each["alone"]["low"] > 0 for each in easy["solvers"])) == (0, True)
    assert easy["condition"] == pytest.approx(readout.solve(PHI, Y, 1e-3).condition, rel=0.5)
    np.save("phi.npy", PHI[:, np.arange(24) % 5])
    code, out, _ = advise("--phi", "phi.npy", "--y", "y.npy", "--l2", "1e-11")
    assert (code, "Use device64:" in out or "Use lstsq:" in out) == (0, True), out
    assert "hybrid: it refuses this problem" in out


def test_an_emulated_device_is_not_timed(shell):
    done = shell("advise", "--device", "sim-mps", "--rows", "300", "--anchors", "16", "--json")
    solvers = {each["name"]: each for each in json.loads(done.out)["solvers"]}
    assert ({each["alone"] for each in solvers.values()}, "EMULATED" in done.out) == ({None}, True)
    assert "lacks" in solvers["device64"]["obstacle"]


def test_a_device_with_a_queue_is_timed_behind_it(shell):
    done = shell("advise", "--device", "lazy", "--rows", "64", "--anchors", "4", "--json")
    assert json.loads(done.out)["solvers"][1]["behind_a_queue"], done.err


@pytest.mark.parametrize(
    ("hybrid", "error", "advised", "why"),
    [
        (2.0, 1e-6, "device", "2.0 times as fast as hybrid"),
        (1.04, 1e-6, "hybrid", "cannot be told from that of device"),
        (0.1, 1e-3, "device", "alone is accurate"),
    ],
)
def test_the_recommendation_weighs_time_and_accuracy(hybrid, error, advised, why):
    solvers = [
        Solver(name, None, missed, missed, True, Interval(time, 0.99 * time, 1.01 * time))
        for name, time, missed in (("device", 1.0, 1e-5), ("hybrid", hybrid, error))
    ]
    device = Device("cpu", "Test", False, "cpu", "cpu")
    said = findings.recommendation(Findings(device, 9, 3, 1, 1e-3, False, 1e3, 9, 0, solvers))
    assert (said.solver, why in said.reason) == (advised, True)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


BAD = {
    "pickle.npy": (lambda p: Path(p).write_bytes(pickle.dumps(Trap())), "pickled"),
    "objects.npy": (lambda p: np.save(p, np.array([Trap()])), "pickled"),
    "objects.pt": (lambda p: torch.save(Trap(), p), "pickled"),
    "legacy-objects.pt": (
        lambda p: torch.save(Trap(), p, _use_new_zipfile_serialization=False),
        "pickled objects",
    ),
    "objects-4.pt": (lambda p: torch.save(Trap(), p, pickle_protocol=4), "pickle protocol 4"),
    "protocol-4.pt": (lambda p: torch.save(PHI, p, pickle_protocol=4), "pickle protocol 4"),
    "legacy-5.pt": (
        lambda p: torch.save(PHI, p, pickle_protocol=5, _use_new_zipfile_serialization=False),
        "pickle protocol 5",
    ),
    "text.pt": (lambda p: Path(p).write_text("N.B. these are no numbers"), "is damaged"),
    "complex.pt": (lambda p: torch.save(PHI * 1j, p), "torch.complex64"),
    "dict.pt": (lambda p: torch.save({"phi": PHI}, p), "holds dict"),
    "text.npy": (lambda p: np.save(p, np.array([["a"]])), "no dense real numbers"),
    "empty.npy": (lambda p: Path(p).touch(), "is damaged"),
    "cut.npy": (
        lambda p: Path(p).write_bytes(Path("phi.npy").read_bytes()[:999]),
        "is damaged",
    ),
    "empty.pt": (lambda p: Path(p).touch(), "is damaged"),
    "table.csv": (lambda p: Path(p).touch(), "no .npy or .pt"),
    "absent.npy": (lambda p: None, "there is no file"),
    "vector.npy": (lambda p: np.save(p, PHI[:, 0]), "[rows, anchors]"),
    "short.npy": (lambda p: np.save(p, PHI[1:]), "a row for each"),
    "nan.npy": (lambda p: np.save(p, PHI.index_fill(0, torch.tensor(7), torch.nan)), "row 7 of"),
    "huge.npy": (lambda p: np.save(p, 1e300 * PHI.double()), "too large for float32"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_with_its_cause(advise, name):
    write, cause = BAD[name]
    write(name)
    code, _, err = advise("--phi", name, "--y", "y.npy")
    assert (code, cause in err, Path("ran").exists()) == (2, True, False), err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--rows 1000000000000 --anchors 500", "GB free"),
        ("--rows 10 --anchors 1000000", "GB free"),
        ("--rows 5 --anchors 9 --l2 0", "singular"),
        ("--rows 10", "give either"),
        ("--phi phi.npy --y y.npy --rows 3", "give either"),
    ],
)
def test_bad_sizes_are_refused(advise, words, cause):
    code, _, err = advise(*words.split())
    assert (code, cause in err) == (2, True), err
