"""Scores `assert_result` and three fixed rules on a folder of KernelBench's modules.

    python tools/kernelbench.py KernelBench/level2

Each module runs in three types, on its own input cut to size. Two right results must pass, and
three planted faults must not. A fault is faint if its error is below twice a right result's.
"""

import argparse
import copy
import runpy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch._dynamo.utils import same

from greenproof.testing import assert_result

Rule = Callable[[Tensor], None]

FACTORS = {torch.bfloat16: 1.03, torch.float16: 1.005, torch.float32: 1.0001}
RIGHT = "eager", "fused"
TILE = 16


class InFloat32(nn.Sequential):
    """For a layer that the CPU lacks in 16 bits."""

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self[0](x.to(torch.promote_types(x.dtype, torch.float32)))
        return y.to(x.dtype)


def load(path: Path, dtype: torch.dtype, most_elements: int) -> tuple[nn.Module, Tensor]:
    """The batch is cut to as few as 2, and then each spatial axis for as long as that works."""
    torch.manual_seed(0)
    problem = runpy.run_path(str(path))
    sizes, batch = problem["get_inputs"].__globals__, problem["batch_size"]
    sizes["batch_size"] = 1
    sizes["batch_size"] = min(max(most_elements // problem["get_inputs"]()[0].numel(), 2), batch)
    module = problem["Model"](*problem["get_init_inputs"]()).eval().requires_grad_(False)
    [x] = problem["get_inputs"]()
    for axis in [*range(2, x.ndim)] * 3:
        half = x.narrow(axis, 0, x.shape[axis] // 2).contiguous()
        try:
            if x.numel() > most_elements and module(half).numel():
                x = half
        except RuntimeError:
            continue
    for name, child in module.named_children():
        if isinstance(child, nn.AvgPool3d):
            setattr(module, name, InFloat32(child))
    return module.to(dtype), x.to(dtype)


def widened(module: nn.Module, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    result: Tensor = copy.deepcopy(module).to(dtype)(x.to(dtype))
    return result


def candidates(module: nn.Module, x: Tensor) -> Iterator[tuple[str, Tensor]]:
    unrounded = widened(module, x)
    yield "fused", (fused := unrounded.to(x.dtype))
    yield "factor", (unrounded * FACTORS[x.dtype]).to(x.dtype)
    unwritten = fused.flatten().clone()
    unwritten[-TILE:] = 0
    yield "last tile", unwritten.view_as(fused)
    shorter = x.clone()
    shorter[:, -1] = 0  # the last term of the first product
    yield "dropped term", widened(module, shorter).to(x.dtype)


def rules(module: nn.Module, x: Tensor, eager: Tensor, exact: Tensor) -> dict[str, Rule]:
    def dynamo(y: Tensor) -> None:
        assert same(eager, y, exact, log_error=lambda *_: None)

    return {
        "assert_result": lambda y: assert_result(y, module, x),
        "assert_close": lambda y: torch.testing.assert_close(y, eager),
        "1e-2": lambda y: torch.testing.assert_close(y, eager, atol=1e-2, rtol=1e-2),
        "Dynamo": dynamo,
    }


def refusal(rule: Rule, y: Tensor) -> str | None:
    try:
        rule(y)
    except AssertionError as error:
        return str(error).partition("\n")[0]
    return None


def score(module: nn.Module, x: Tensor, name: str) -> Iterator[tuple[str, str, bool]]:
    """Each result's kind, each rule, and whether it refuses."""
    results = {"eager": module(x), **dict(candidates(module, x))}
    exact = widened(module, x, torch.float64)
    errors = {kind: (y.double() - exact).norm() for kind, y in results.items()}
    tests = rules(module, x, results["eager"], exact)
    if "cannot be judged" in (reason := refusal(tests["assert_result"], results["fused"]) or ""):
        print(f"{name}: {reason}")
        return
    for kind, y in results.items():
        if kind not in RIGHT and y.equal(results["fused"]):
            print(f"{name}, {kind}: changes no bit")
            continue
        is_faint = kind not in RIGHT and errors[kind] < 2 * max(errors[each] for each in RIGHT)
        label = "faint" if is_faint else kind
        for rule, test in tests.items():
            is_refused = (words := refusal(test, y)) is not None
            if rule == "assert_result" and is_refused == (kind in RIGHT):
                print(f"{name}, {kind}{' (faint)' * is_faint}: {words or 'passes'}")
            yield label, rule, is_refused


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", type=Path, nargs="+")
    parser.add_argument("--most-elements", type=int, default=2**14, help="of an input")
    options = parser.parse_args()
    paths = [file for each in options.modules for file in sorted(each.glob("*.py")) or [each]]
    counts: dict[tuple[torch.dtype, str, str], Counter[bool]] = defaultdict(Counter)
    for dtype in FACTORS:
        for path in paths:
            module, x = load(path, dtype, options.most_elements)
            for kind, rule, is_refused in score(module, x, f"{path.stem} in {dtype}"):
                counts[dtype, kind, rule][is_refused] += 1
    for key, count in counts.items():
        print(*key, f"refuses {count[True]} of {count.total()}", sep="\t")


if __name__ == "__main__":
    main()
