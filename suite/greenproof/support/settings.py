"""What a run is asked to do. The checks read it from the environment, also under plain pytest."""

import os
import shlex
from dataclasses import dataclass

from greenproof.support.errors import CommandError

PROFILES = ("quick", "full")
SUITES = ("core", "ops", "models", "compiled")
WITH_MODELS = ("models", "compiled")  # the suites that need Hugging Face's libraries


@dataclass(frozen=True)
class Settings:
    device: str = "auto"
    imports: tuple[str, ...] = ()
    subject: str = "greenfit"
    profile: str = "quick"
    seed: int = 0
    vendor: str = ""  # if set, a device of any other vendor counts as unavailable
    reproducers: str = ""  # the folder for them, if they are wanted
    digests: str = ""  # the folder with a runner's own
    suite: str = "core"
    calls: str = ""  # the folder in which they are kept, if they are

    @classmethod
    def from_environment(cls) -> "Settings":
        def read(name: str, default: str = "") -> str:
            return os.environ.get(f"GREENPROOF_{name}", "").strip() or default

        profile, seed = read("PROFILE", cls.profile), read("SEED", "0")
        if profile not in PROFILES:
            raise CommandError(f"GREENPROOF_PROFILE must be quick or full, not {profile!r}")
        if (suite := read("SUITE", cls.suite)) not in SUITES:
            raise CommandError(
                f"GREENPROOF_SUITE must be one of {', '.join(SUITES)}, not {suite!r}"
            )
        if not seed.isdecimal():
            raise CommandError(f"GREENPROOF_SEED must be a whole number, not {seed!r}")
        return cls(
            device=read("DEVICE", cls.device),
            imports=tuple(read("IMPORT").replace(",", " ").split()),
            subject=read("SUBJECT", cls.subject),
            profile=profile,
            seed=int(seed),
            vendor=read("VENDOR"),
            reproducers=read("REPRODUCERS"),
            digests=read("DIGESTS"),
            suite=suite,
            calls=read("CALLS"),
        )

    def environment(self) -> dict[str, str]:
        values = vars(self) | {"import": ",".join(self.imports)}
        return {f"GREENPROOF_{k.upper()}": str(v) for k, v in values.items() if k != "imports"}

    def rerun_command(self, check_id: str) -> str:
        words = ["greenproof", "run", "--device", self.device]
        for module in self.imports:
            words += ["--import", module]
        for name in ("suite", "subject", "profile", "seed"):
            if (value := getattr(self, name)) != getattr(Settings, name):
                words += [f"--{name}", str(value)]
        return shlex.join([*words, "-k", check_id])


def pinned(device: str, target: str, device_type: str) -> str:
    """What was asked for, once that kind has answered. A choice might next fall on the CPU."""
    if ":" in device and "," not in device:
        return device
    entries = (each.strip() for each in device.lower().split(","))
    own = ",".join(each for each in entries if each.partition(":")[0] in (target, device_type))
    return own if ":" in own else target
