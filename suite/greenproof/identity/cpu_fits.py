"""Digests of the CPU branch's results. As a program, prints those of a fresh process."""

import hashlib
import json
import platform
import re
import sys

import torch

from greenproof import problems
from greenproof.numerics import measure
from greenproof.oracles import baseline
from greenproof.oracles.kernel import GREENS
from greenproof.problems import Problem
from greenproof.subjects import Branch, Subject, Tensors
from greenproof.subjects.loading import load_subject

CASES = (*GREENS, "small")


def problem(case: str, seed: int = 0) -> Problem:
    """Each operator on ragged batches, classifying and regressing in turn, and one larger fit."""
    if case == "small":
        return problems.fit_problem("small", seed, epochs=1)
    classify = CASES.index(case) % 2 == 1
    return problems.fit_problem("tiny", seed, classify=classify, operator=case, epochs=2)


def cpu_fit(subject: Subject, fit_problem: Problem) -> Tensors:
    return subject.learner(fit_problem, torch.device("cpu"), Branch("cpu")).fit()


def digest(result: Tensors) -> str:
    hashed = hashlib.sha256()
    for name in sorted(result):
        hashed.update(name.encode() + measure.as_bytes(result[name]).numpy().tobytes())
    return hashed.hexdigest()


def key() -> dict[str, str]:
    """What decides the bits, once the numerical profile is pinned."""
    build = torch.__config__.show()
    mkl = re.search(r"Math Kernel Library Version ([\d.]+)", build)
    other = re.search(r"BLAS_INFO=(\w+)", build)
    return {
        "torch": str(torch.__version__),
        "torch_commit": torch.version.git_version,
        "blas": f"MKL {mkl[1]}" if mkl else other[1] if other else "unknown",
        "system": f"{platform.system()} {platform.machine()}",
        "instruction_set": torch.backends.cpu.get_cpu_capability(),
    }


def main(subject_name: str, threads: str, source: str, *cases: str) -> None:
    torch.set_num_threads(int(threads))
    subject = load_subject(subject_name)
    fit = baseline.fit if source == "baseline" else lambda each: cpu_fit(subject, each)
    print(
        json.dumps({"key": key(), "digests": {c: digest(fit(problem(c))) for c in cases or CASES}})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
