"""Builds the site's pages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import resources
from pathlib import Path

import jinja2

import greenproof
from greenproof.dashboard import asv_pages, charts, failures, shadowed, site_folder, sources
from greenproof.dashboard.device import DeviceView
from greenproof.dashboard.failures import Failure
from greenproof.records import history
from greenproof.records.history import POOL_NAME, Point
from greenproof.support import files
from greenproof.support.errors import CommandError
from greenproof.support.settings import SUITES
from greenproof.support.text import checksum_of, counted, printable, slug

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
    templates.globals |= {"SHADOW": shadowed.SHADOW, "TIMINGS": failures.TIMINGS}
    templates.filters["in_order"] = partial(sorted, key=charts.in_order)
    return templates


def _pools(given: Sources) -> Iterator[tuple[DeviceView, list[Point]]]:
    """Pools and results keep apart, as they may share a name."""

    def view(kind: str, name: str, points: list[Point], folder: Path) -> DeviceView:
        stem = name if POOL_NAME.fullmatch(name) else f"{slug(name)}-{checksum_of(name)}"
        return DeviceView(name, f"{kind}-{stem}.html", points, folder)

    if given.history:
        for name, points in history.read(given.history):
            yield view("pool", name, points, given.history / name), points
    if given.results:
        for name, points, folder in sources.from_results(given.results):
            yield view("result", name, points, folder), points
        for point, folder in shadowed.points(given.results):
            yield view("shadow", point.pool, [point], folder), [point]


def _copy_reproducers(device: DeviceView, found: list[Failure], site: Path) -> dict[str, list[str]]:
    """By script, the addresses of its files. Not a shadow's, which may hold a program's tensors."""
    addresses: dict[str, list[str]] = {}
    for name in {each.finding.reproducer for each in found} if device.kind != "shadow" else ():
        for path in history.reproducer(name, device.folder) if name else ():
            address = f"reproducers/{device.page.removesuffix('.html')}/{path.name}"
            files.write_atomically(site / address, path.read_bytes())
            addresses.setdefault(str(name), []).append(address)
    return addresses


def _device_page(device: DeviceView, points: list[Point], site: Path) -> dict[str, object]:
    drift, ratios = None, device.timed.ratios if device.timed else {}
    if device.has_history and len(points) > 1:
        groups = charts.groups(points)
        device.note_moves(points, "Errors", errors := charts.moved(groups, "share"))
        device.note_moves(points, "Times", charts.moved(groups, "seconds"))
        drift = charts.drift(points, groups, errors)
    found = failures.of(points)
    return {
        "device": device,
        "points": points,
        "failures": found,
        "reproducers": _copy_reproducers(device, found, site),
        "changes": dict(charts.changes(points)),
        "data": {
            "margins": [*charts.margins(device.reported)] if device.reported else [],
            "ratios": {charts.case_title(case): ratio for case, ratio in ratios.items()},
            "drift": drift,
        },
    }


def _write(given: Sources, folder: Path) -> int:
    plotly = resources.files("plotly") / "package_data" / "plotly.min.js"
    for asset in (*(_HERE / "static").iterdir(), plotly):
        files.write_atomically(folder / asset.name, asset.read_bytes())
    has_asv = bool(given.asv and asv_pages.publish(given.asv, folder / "asv", given.asv_flags))
    templates, devices = _templates(has_asv=has_asv), list[DeviceView]()

    def render(template: str, page: str = "", **values: object) -> None:
        text = templates.get_template(template).render(values)
        files.write_atomically(folder / (page or template), text)

    for device, points in _pools(given):
        devices.append(device)
        render("device.html", device.page, **_device_page(device, points, folder))
    devices.sort(key=lambda device: (not device.has_history, device.urgency))
    if not devices:
        raise CommandError("no run was found. Check the folders of --history and --results.")
    numbers = {number for each in devices for number in each.requirements}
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
