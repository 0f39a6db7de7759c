"""What a shadowed program's ops were found to be, as `shadow.json` holds it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from greenproof.records.kept_calls import KeptCall
from greenproof.records.runs import Device, Suite, Verdict
from greenproof.support import files
from greenproof.support.errors import Exit
from greenproof.support.statuses import CallStatus
from greenproof.support.text import counted

SCHEMA = 2
FILE = "shadow.json"

# The names of the gaps that are named after no op and no other accelerator.
HOST, COMPILED, POINTERS = "cpu", "compiled", "pointers"
NO_SUCH_OP = "a formula names this op, and there is none"
CHILD_PROCESSES, THREADS, RANKS = "child-processes", "threads", "ranks"

Ending = Literal["running", "finished", "failed", "crashed", "interrupted"]
Cause = Literal["device", "overflow", "intermediate", "undefined", "infinity", "data", "unknown"]


@dataclass(frozen=True)
class Origin:
    """Where a call came from. For a backward op, where its forward op did."""

    source: str | None = None  # the user's own line
    library: str | None = None  # the line in another package, if that made the call
    module: str | None = None
    backward: bool = False
    process: str | None = None  # such as "rank 1", in the result of several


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
    relative_error: float | None = None  # of the element that is furthest off, up to 1
    shortcut: str | None = None  # that explains an imprecise call
    is_collective: bool | None = None


@dataclass
class Reproducer:
    script: str  # relative to the folder of shadow.json
    call: str
    where: str


@dataclass
class OpResult:
    """`calls` is the sum of `judged`, `repeats` and `skipped`."""

    name: str
    status: CallStatus = "unjudged"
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
    kept: KeptCall | None = None
    wrong_in: list[str] | None = None  # these processes, in the result of several

    def __post_init__(self) -> None:
        if self.status != "unjudged" and not self.worst:
            raise ValueError(f"{self.name!r:.60} is {self.status}, and has no worst call")

    @property
    def is_a_region(self) -> bool:
        return self.name.startswith(f"{COMPILED} ")


@dataclass
class NonFinite:
    """An op's first call that made NaN or an infinity, or that was the run's first to meet one."""

    op: str
    cause: Cause
    call: str
    origin: Origin
    dtype: str
    made: str  # "NaN" or "an infinity"
    type_maximum: float
    true_size: float | None = None  # the largest float64 result among the lost elements


@dataclass(frozen=True)
class Gap:
    """Work that was not judged."""

    name: str  # by which `--allow-unjudged` accepts it
    reason: str
    origin: Origin | None = None


@dataclass(frozen=True)
class Rank:
    """Of one process in a distributed job."""

    index: int
    world_size: int


@dataclass(kw_only=True)
class Shadowed:
    schema: Literal[1, 2] = 2
    ending: Ending = "running"  # of the program
    program: str | None = None
    rank: Rank | None = None
    job: str | None = None  # an id, which the results of its child processes have as `part_of`
    part_of: str | None = None
    processes: list[str] | None = None  # whose results this one holds too
    device: Device
    suite: Suite
    torch: str
    date: str
    seconds: float = 0
    every_call: bool = False
    keep_calls: bool = False  # its kept calls and reproducers hold the program's own values
    allow_unjudged: list[str] = field(default_factory=list)  # the names of the accepted gaps
    ops: list[OpResult] = field(default_factory=list)  # in the order of their first call
    nonfinite: list[NonFinite] = field(default_factory=list)  # earliest first
    compiled: list[str] = field(default_factory=list)  # regions whose compiled code is not seen
    other_devices: dict[str, int] = field(default_factory=dict)  # calls that were not watched
    unseen: list[Gap] = field(default_factory=list)  # the gaps that no field above shows
    errors: list[str] = field(default_factory=list)  # in the user's formulas

    @property
    def partial(self) -> bool:
        return self.ending != "finished" or not self.total("judged")

    def having(self, status: CallStatus) -> list[OpResult]:
        return [op for op in self.ops if op.status == status]

    def total(self, count: str) -> int:
        return sum(getattr(op, count) for op in self.ops)


def _skipped(op: OpResult, reason: str) -> Gap:
    if op.is_a_region:
        return Gap(COMPILED, f"{op.name.removeprefix(COMPILED).strip()}: {reason}")
    return Gap(op.name, reason)


def gaps(record: Shadowed) -> list[Gap]:
    """All the work that was not judged, accepted or not. Sampling of repeats is no gap."""
    found = [
        _skipped(op, f"{count:,} of {counted(op.calls, 'call')}: {reason}")
        for op in sorted(record.ops, key=lambda op: -op.skipped)
        for reason, count in op.reasons.items()
    ]
    found += [
        Gap(COMPILED, f"the compiled region {region} is not compared with its source")
        for region in record.compiled
    ]
    found += [
        Gap(device, f"{counted(count, 'call')} ran on this device, which was not watched")
        for device, count in record.other_devices.items()
        if device != HOST  # which also prepares data, and so is a gap only if `unseen` has it
    ]
    return found + record.unseen


def open_gaps(record: Shadowed) -> list[Gap]:
    """Those that the user has not accepted."""
    return [gap for gap in gaps(record) if gap.name not in record.allow_unjudged]


def exit_code(record: Shadowed) -> Exit:
    """A wrong op comes first, since it may be why the program failed."""
    if record.having("wrong"):
        return Exit.NOT_CONFORMANT
    is_incomplete = record.partial or record.errors or open_gaps(record)
    return Exit.INCOMPLETE if is_incomplete else Exit.CONFORMANT


def verdict(record: Shadowed) -> Verdict:
    """In a run's words."""
    code = exit_code(record)
    return "incomplete" if code == Exit.INCOMPLETE else "not-conformant" if code else "conformant"


def read(path: Path) -> Shadowed:
    return files.read_record(Shadowed, path, SCHEMA)


def write(record: Shadowed, folder: Path) -> None:
    files.write_atomically(folder / FILE, files.to_json(record))
