"""The host."""

import os
import platform
import re
import sys
from pathlib import Path

import torch

from greenfit.devices.vendor import Vendor, tool_output


class Cpu(Vendor):
    name = device_type = "cpu"
    label = "CPU"
    compiler = "inductor"
    guaranteed = (
        *("float64", "float16", "bfloat16", "float8", "fused_adamw"),
        *("cholesky_ex", "solve_triangular", "cholesky_solve", "lstsq"),
    )
    numerics_variables = (
        "ATEN_CPU_CAPABILITY",
        "MKL_CBWR",
        "MKL_ENABLE_INSTRUCTIONS",
        "MKL_NUM_THREADS",
        "OMP_NUM_THREADS",
        "ONEDNN_DEFAULT_FPMATH_MODE",
    )

    def device(self, index: int | None) -> torch.device:
        return torch.device("cpu")

    def device_name(self, device: torch.device) -> str:
        if found := re.search(r"^model name\s*: (.+)", _proc("cpuinfo"), re.MULTILINE):
            return found[1]
        if sys.platform == "darwin":
            return tool_output("sysctl", "-n", "machdep.cpu.brand_string") or self.label
        return platform.processor() or platform.machine()

    def facts(self, device: torch.device) -> dict[str, object]:
        return {"instruction_set": torch.backends.cpu.get_cpu_capability(), "cores": os.cpu_count()}

    def native_bfloat16(self, device: torch.device) -> bool:
        return bool(re.search(r"\b(avx512_|amx_)?bf16\b", _proc("cpuinfo")))

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def memory(self, device: torch.device) -> tuple[int, int] | None:
        free, total = _bytes("meminfo", "MemAvailable"), _bytes("meminfo", "MemTotal")
        return None if free is None or total is None else (free, total)

    def peak_memory(self, device: torch.device) -> int | None:
        return _bytes("self/status", "VmHWM")

    def reports_every_fallback(self) -> bool:
        return True


def _proc(name: str) -> str:
    path = Path("/proc", name)
    return path.read_text(errors="replace") if path.exists() else ""


def _bytes(name: str, field: str) -> int | None:
    found = re.search(rf"^{field}:\s*(\d+) kB", _proc(name), re.MULTILINE)
    return int(found[1]) * 1024 if found else None
