"""Builds the site's pages."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import jinja2

import greenproof
from greenproof.dashboard import asv_pages, charts, shadowed, site_folder, sources
from greenproof.dashboard.device import DeviceView
from greenproof.records import history
from greenproof.records.history import POOL_NAME, Point
from greenproof.support import files
from greenproof.support.errors import CommandError
from greenproof.support.settings import SUITES
from greenproof.support.text import counted, printable, slug

_HERE = Path(__file__).parent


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
    templates.globals["SHADOW"] = shadowed.SHADOW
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
    for point in shadowed.points(given.results) if given.results else ():
        yield point.pool, page("shadow", point.pool), [point], False


def _write(given: Sources, folder: Path) -> int:
    plotly = resources.files("plotly") / "package_data" / "plotly.min.js"
    for asset in (*(_HERE / "static").iterdir(), plotly):
        files.write_atomically(folder / asset.name, asset.read_bytes())
    has_asv = bool(given.asv and asv_pages.publish(given.asv, folder / "asv", given.asv_flags))
    templates, devices = _templates(has_asv=has_asv), list[DeviceView]()

    def render(template: str, page: str = "", **values: object) -> None:
        text = templates.get_template(template).render(values)
        files.write_atomically(folder / (page or template), text)

    for name, page, points, has_history in _pools(given):
        devices.append(device := DeviceView(name, page, points, has_history=has_history))
        data = {
            "margins": charts.margins(device.reported) if device.reported else [],
            "ratios": device.timed.ratios if device.timed else {},
            "drift": charts.drift(points) if has_history and len(points) > 1 else None,
        }
        changes = dict(charts.changes(points))
        render("device.html", page, device=device, points=points, changes=changes, data=data)
    if not devices:
        raise CommandError("no run was found. Check the folders of --history and --results.")
    numbers = sorted({n for each in devices for n in each.requirements}, key=charts.in_order)
    kinds = *SUITES, shadowed.SHADOW
    suites = [name for name in kinds if any(name in each.suites for each in devices)]
    today = history.now().date()
    render("index.html", devices=devices, suites=suites, numbers=numbers, today=today)
    render("compare.html", devices=devices, data=[each.to_compare() for each in devices])
    return len(devices)


def build(given: Sources, out: Path) -> int:
    """Returns the number of devices."""
    if given.history and given.history.resolve() == out.resolve():
        raise CommandError(f"{out} is the history, which holds only pools. Change --out.")
    with site_folder.staged(out) as folder:
        return _write(given, folder)
