"""What a shadowed program's ops were found to be, as `shadow.json` holds it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from greenproof.records import reproducers
from greenproof.records.run_folder import REPRODUCERS
from greenproof.records.runs import Device, Suite
from greenproof.support import files
from greenproof.support.errors import Exit

SCHEMA = 1
FILE = "shadow.json"
_PREFIX = "shadow-"  # so that a run in the same folder does not take a reproducer for its own

Status = Literal["unjudged", "right", "imprecise", "wrong"]
SEVERITY: tuple[Status, ...] = ("unjudged", "right", "imprecise", "wrong")
Ending = Literal["running", "finished", "failed", "crashed", "interrupted"]
Cause = Literal["device", "overflow", "intermediate", "undefined", "unknown"]


@dataclass(frozen=True)
class Origin:
    """Where a call came from. For a backward op, where its forward op did."""

    source: str | None = None  # the user's own line
    library: str | None = None  # the line in another package, if that made the call
    module: str | None = None
    backward: bool = False


@dataclass(frozen=True)
class Operand:
    dtype: str
    shape: list[int]
    strides: list[int]
    offset: int


@dataclass
class WorstCall:
    overload: str
    operands: list[Operand]
    arguments: str  # the others
    origin: Origin
    share: float  # of the legal limit if the call is wrong, and else of the precise one
    detail: str
    where: str | None = None  # the elements outside that limit
    replayed_with: str | None = None  # other operands than the program's


@dataclass
class Reproducer:
    script: str  # relative to the folder of shadow.json
    call: str
    where: str


@dataclass
class OpResult:
    """`calls` is the sum of `judged`, `repeats` and `skipped`."""

    name: str
    status: Status = "unjudged"
    calls: int = 0
    judged: int = 0
    repeats: int = 0  # left out by sampling, as a call with their signature was judged
    skipped: int = 0
    reasons: dict[str, int] = field(default_factory=dict)  # for the skipped calls
    in_part: int = 0  # of the judged calls, and so are the next two
    imprecise: int = 0
    wrong: int = 0
    worst: WorstCall | None = None
    reproducer: Reproducer | None = None

    def __post_init__(self) -> None:
        if self.status != "unjudged" and not self.worst:
            raise ValueError(f"{self.name!r:.60} is {self.status}, and has no worst call")


@dataclass
class NonFinite:
    """An op's first call that made NaN or an infinity from finite inputs."""

    op: str
    cause: Cause
    call: str
    origin: Origin
    dtype: str
    made: str  # "NaN" or "an infinity"
    type_maximum: float
    true_size: float | None = None  # the largest float64 result among the lost elements


@dataclass(kw_only=True)
class Shadowed:
    schema: Literal[1] = 1
    ending: Ending = "running"  # of the program
    program: str | None = None
    device: Device
    suite: Suite
    torch: str
    date: str
    seconds: float = 0
    every_call: bool = False
    ops: list[OpResult] = field(default_factory=list)  # in the order of their first call
    nonfinite: list[NonFinite] = field(default_factory=list)  # earliest first
    compiled: list[str] = field(default_factory=list)  # regions whose fused kernels are not seen
    other_devices: dict[str, int] = field(default_factory=dict)  # calls that were not watched

    def having(self, status: Status) -> list[OpResult]:
        return [op for op in self.ops if op.status == status]

    def total(self, count: str) -> int:
        return sum(getattr(op, count) for op in self.ops)


def exit_code(record: Shadowed) -> Exit:
    """A wrong op comes first, since it may be why the program failed."""
    if record.having("wrong"):
        return Exit.NOT_CONFORMANT
    is_whole = record.ending == "finished" and record.total("judged")
    return Exit.CONFORMANT if is_whole else Exit.INCOMPLETE


def read(path: Path) -> Shadowed:
    return files.read_record(Shadowed, path, SCHEMA)


def write(record: Shadowed, folder: Path) -> None:
    files.write_atomically(folder / FILE, files.to_json(record))


def publish(record: Shadowed, scratch: Path, out: Path) -> None:
    """Stores the record, with those of the reproducers in `scratch` that show their fault."""
    drafts = [(op, op.reproducer) for op in record.ops if op.reproducer]
    shown = reproducers.first_that_fail([[scratch / draft.script] for _, draft in drafts])
    with files.locked(out):
        stale = set(out.glob(f"{REPRODUCERS}/{_PREFIX}*-????????.py"))
        for op, draft in drafts:
            script, op.reproducer = scratch / draft.script, None
            if script in shown:
                name = f"{REPRODUCERS}/{_PREFIX}{script.name}"
                for suffix in (".npz", ".py"):
                    content = script.with_suffix(suffix).read_bytes()
                    files.write_atomically((out / name).with_suffix(suffix), content)
                op.reproducer = Reproducer(name, draft.call, draft.where)
                stale.discard(out / name)
        write(record, out)
        for script in stale:
            reproducers.remove(script)
