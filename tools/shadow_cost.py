"""What the default shadow costs in time and memory: nox -s shadow-cost.

Each measurement trains a small transformer in a process of its own, and the two kinds alternate.
"""

import argparse
import json
import resource
import statistics
import sys
import time
from contextlib import nullcontext

import torch
from torch import nn
from torch.nn import functional

from greenproof.shadow import Shadow
from greenproof.support import processes
from greenproof.support.text import say

TIME_TARGET = 3
_LAYERS, _HEADS, _WIDTH, _VOCABULARY, _LENGTH = 4, 4, 128, 1000, 64
_GROWTH_ALLOWED = 0.05  # of the peak, from the 100th step to the last


def _peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def _train(batch: int, steps: int, *, shadowed: bool) -> dict[str, float]:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(_WIDTH, _HEADS, 4 * _WIDTH, 0.0, "gelu", batch_first=True)
    encoder = nn.TransformerEncoder(layer, _LAYERS, enable_nested_tensor=False)
    model = nn.Sequential(
        nn.Embedding(_VOCABULARY, _WIDTH), encoder, nn.Linear(_WIDTH, _VOCABULARY)
    )
    optimizer, found = torch.optim.AdamW(model.parameters()), {}
    started = time.perf_counter()
    with Shadow("cpu") if shadowed else nullcontext():
        for step in range(1, steps + 1):
            tokens = torch.randint(_VOCABULARY, (batch, _LENGTH))
            optimizer.zero_grad()
            functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
            optimizer.step()
            if step == 100:
                found = {"seconds": time.perf_counter() - started, "peak": _peak_megabytes()}
    return found | {"final_peak": _peak_megabytes()}


def _measure(batch: int, steps: int, kind: str) -> dict[str, float]:
    words = ["--batch", str(batch), "--steps", str(steps), "--only", kind]
    done = processes.run([sys.executable, __file__, *words], timeout=3600)
    if done.code:
        sys.exit(done.last_error)
    found: dict[str, float] = json.loads(done.text)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=300, help="over which memory must not grow")
    parser.add_argument("--only", choices=["plain", "shadowed"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        say(json.dumps(_train(options.batch, options.steps, shadowed=options.only == "shadowed")))
        return 0
    pairs = [
        (_measure(options.batch, 100, "plain"), _measure(options.batch, steps, "shadowed"))
        for steps in (100, 100, max(options.steps, 100))
    ]
    for plain, shadowed in pairs:
        times = f"{plain['seconds']:.1f} s plain, {shadowed['seconds']:.1f} s shadowed"
        say(f"100 steps: {times}; peak {plain['peak']:.0f} MB and {shadowed['peak']:.0f} MB")
    ratio = statistics.median(shadowed["seconds"] / plain["seconds"] for plain, shadowed in pairs)
    plain, shadowed = pairs[-1]
    say(f"median time ratio {ratio:.2f} (target: at most {TIME_TARGET})")
    say(f"peak after {options.steps} shadowed steps: {shadowed['final_peak']:.0f} MB")
    fits = shadowed["peak"] <= 2 * plain["peak"] + 1000
    is_steady = shadowed["final_peak"] <= (1 + _GROWTH_ALLOWED) * shadowed["peak"]
    return 0 if ratio <= TIME_TARGET and fits and is_steady else 1


if __name__ == "__main__":
    sys.exit(main())
