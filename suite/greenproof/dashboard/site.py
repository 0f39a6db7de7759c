"""Builds the site beside its folder, and only then puts it in the earlier one's place."""

import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import jinja2

import greenproof
from greenproof.dashboard import asv_pages, charts, sources
from greenproof.dashboard.device import Device
from greenproof.records import history
from greenproof.records.history import POOL_NAME, Point
from greenproof.support import files
from greenproof.support.errors import CommandError
from greenproof.support.settings import SUITES
from greenproof.support.text import counted, printable, slug

_HERE = Path(__file__).parent
_OWN_ENTRY = re.compile(r"(index|compare|pool-.*|result-.*)\.html|plotly\.min\.js|asv")


@dataclass(frozen=True)
class Sources:
    history: Path | None = None
    results: Path | None = None
    asv: Path | None = None
    asv_flags: Sequence[str] = ()


def _templates(**shared: object) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}  # and in their own order
    templates.filters |= {"slug": slug, "printable": printable, "counted": counted}
    templates.globals |= {"version": greenproof.__version__, "label": charts.label} | shared
    return templates


def _pools(given: Sources) -> Iterator[tuple[str, str, list[Point], bool]]:
    """Each with its page. Pools and results keep apart, as they may share a name."""

    def page(kind: str, name: str) -> str:
        checksum = zlib.crc32(files.encoded(name))
        return (
            f"{kind}-{name if POOL_NAME.fullmatch(name) else f'{slug(name)}-{checksum:08x}'}.html"
        )

    for name, points in history.read(given.history) if given.history else ():
        yield name, page("pool", name), points, True
    for name, points in sources.from_results(given.results) if given.results else ():
        yield name, page("result", name), points, False


def _write(given: Sources, folder: Path) -> int:
    shutil.copytree(_HERE / "static", folder, copy_function=shutil.copyfile)
    plotly = resources.files("plotly") / "package_data" / "plotly.min.js"
    (folder / "plotly.min.js").write_bytes(plotly.read_bytes())
    has_asv = bool(given.asv and asv_pages.publish(given.asv, folder / "asv", given.asv_flags))
    templates, devices = _templates(has_asv=has_asv), list[Device]()

    def render(template: str, page: str = "", **values: object) -> None:
        text = templates.get_template(template).render(values)
        (folder / (page or template)).write_bytes(files.encoded(text))

    for name, page, points, has_history in _pools(given):
        devices.append(device := Device.of(name, page, points, has_history=has_history))
        data = {
            "margins": charts.margins(device.reported) if device.reported else [],
            "ratios": device.timed.ratios if device.timed else {},
            "drift": charts.drift(points) if len(points) > 1 else None,
        }
        changes = {point.date: text for point, text in charts.changes(points)}
        render("device.html", page, device=device, points=points, changes=changes, data=data)
    if not devices:
        raise CommandError("no run was found. Check the folders of --history and --results.")
    numbers = sorted({n for each in devices for n in each.requirements}, key=charts.in_order)
    suites = [name for name in SUITES if any(name in each.suites for each in devices)]
    newest = max(each.latest.time for each in devices)
    render("index.html", devices=devices, suites=suites, numbers=numbers, newest=newest)
    render("compare.html", devices=devices, data=[each.to_compare() for each in devices])
    return len(devices)


def _may_replace(out: Path) -> bool:
    """If it is empty, a site and nothing else, or what `asv publish` wrote and would replace."""
    if not out.is_dir() or (out / "asv.js").is_file():
        return not out.is_file()
    names = {path.name for path in out.iterdir()}
    own = {path.name for path in (_HERE / "static").iterdir()}
    return not names or (bool(own & names) and all(map(_OWN_ENTRY.fullmatch, names - own)))


def build(given: Sources, out: Path) -> int:
    """Returns the number of devices."""
    if not _may_replace(out):
        raise CommandError(f"{out} holds something other than a site. Give --out a new folder.")
    out = out.resolve()
    inputs = [Path.cwd(), *(each.resolve() for each in (given.history, given.results) if each)]
    if any(each.is_relative_to(out) for each in inputs):
        raise CommandError(f"{out} is replaced whole, and is in use. Give --out another folder.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".greenproof-", dir=out.parent) as scratch:
        count = _write(given, Path(scratch, "new"))
        if out.exists():
            out.rename(Path(scratch, "old"))
        Path(scratch, "new").rename(out)
    return count
