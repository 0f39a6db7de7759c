// Draws a page's charts from its #data. Text from a device reaches the page only through
// `textContent`, and reaches Plotly, which reads some HTML, only through `inert`.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const inert = (text) => text.replace(/[&<>]/g, (sign) => `&#${sign.charCodeAt(0)};`);

const [BAD, AMBER, GREY] = ["#cf2e2e", "#9a5b00", "#667085"];
const GOOD = document.querySelector("main.stale") ? GREY : "#1a7f4b";
const OUTCOMES = { passed: [GOOD, "square"], failed: [BAD, "x"] };
const UNDECIDED = ["#6f42c1", "circle-open"];
const SHARE_AXIS = {
  type: "log",
  range: [-3.2, 2.2],
  tickvals: [1e-3, 1e-2, 0.1, 1, 10, 100],
  ticktext: ["≤ 0.1%", "1%", "10%", "limit", "10×", "≥ 100×"],
};

// It always holds 1, and has about five ticks, at powers of a root of 2.
function ratioAxis(traces, axis) {
  const ends = (trace) => trace.ends ?? trace[axis];
  const powers = [0.9, 1.1, ...traces.flatMap(ends)].filter(Boolean).map(Math.log2);
  const [low, high] = [Math.min(...powers), Math.max(...powers)];
  const [step, decades] = [2 ** Math.ceil(Math.log2((high - low) / 6)), (power) => power * Math.log10(2)];
  const range = [low - step / 3, high + step / 3].map(decades);
  return { type: "log", range, tick0: 0, dtick: decades(step), tickformat: ".3~r", ticksuffix: "×" };
}

const onScale = (share) => (share === null ? null : Math.min(Math.max(share, 1e-3), 100));
const inWords = (share) => {
  if (share >= 1e9) return "off the scale, or failed with no measurement";
  return share >= 10 ? `${share} times the limit` : `${+(100 * share).toPrecision(3)}% of the limit`;
};
const rule = (axis, at, color, dash = "solid") => {
  const across = axis === "x" ? "y" : "x";
  const ends = { [`${axis}0`]: at, [`${axis}1`]: at, [`${across}0`]: 0, [`${across}1`]: 1 };
  return { type: "line", [`${across}ref`]: "paper", ...ends, line: { color, dash, width: 1.2 } };
};

function fillTable(table, heading, rows) {
  const line = (tag, texts) => {
    const row = document.createElement("tr");
    row.append(...texts.map((textContent) => Object.assign(document.createElement(tag), { textContent })));
    return row;
  };
  const body = rows.length ? rows : [["None"]];
  table.replaceChildren(line("th", heading), ...body.map((texts) => line("td", texts)));
}

// Beneath a chart, for a keyboard, a screen reader or a finger.
function offerValues(chart, [heading, rows]) {
  if (!chart.values) {
    chart.values = Object.assign(document.createElement("details"), { className: "values" });
    chart.values.innerHTML = '<summary>The values as a table</summary><div class="wide" tabindex="0"><table></table></div>';
    chart.after(chart.values);
  }
  fillTable(chart.values.querySelector("table"), heading, rows);
}

function draw(id, traces, layout, values) {
  // A fixed range leaves a swipe to scroll the page.
  const axis = { automargin: true, gridcolor: "#eceef2", zeroline: false, fixedrange: true };
  const whole = {
    font: { family: "system-ui, sans-serif", size: 12, color: "#1c2330" },
    colorway: ["#175cd3", "#e8710a", "#12908e", "#9334e6", "#c2185b", "#5f6b1a"],
    margin: { l: 10, r: 25, t: 15, b: 10 },
    legend: { orientation: "h", y: 0, yref: "container", yanchor: "bottom" },
    hovermode: "closest",
    dragmode: false,
    ...layout,
    xaxis: { ...axis, ...layout.xaxis },
    yaxis: { ...axis, ...layout.yaxis },
  };
  const place = byId(id);
  offerValues(place, values);
  place.style.minHeight = `${layout.height}px`; // or a link to something below would miss it
  // In turn, as Plotly fails if a chart is taken away while it is still being laid out.
  place.drawn = Promise.resolve(place.drawn).then(() => {
    Plotly.purge(place);
    const isEmpty = !traces.some((trace) => trace.x.length);
    place.textContent = isEmpty ? "There is nothing to show." : "";
    if (isEmpty) place.style.minHeight = "";
    return isEmpty || Plotly.newPlot(place, traces, whole, { responsive: true, displayModeBar: false });
  });
}

// The address holds the selectors' choices, and they only follow it. So Back works.
function followAddress(selectors, show) {
  const chosen = () => new URLSearchParams(location.hash.slice(1));
  const choose = (name, select) => {
    const wanted = [...select.options].findIndex((option) => option.value === chosen().get(name));
    if (wanted >= 0) select.selectedIndex = wanted;
  };
  for (const select of Object.values(selectors)) {
    select.onchange = () => {
      location.hash = new URLSearchParams(Object.entries(selectors).map(([name, each]) => [name, each.value]));
    };
  }
  addEventListener("hashchange", () => show(choose, chosen()));
  show(choose, chosen());
}

function drawMargins(rows) {
  const marks = rows.flatMap(({ shares, ...row }) =>
    Object.entries(shares).map(([name, share]) => ({ ...row, name, share })));
  const colour = ({ share, standing }) => (share <= 1 ? GOOD : standing === "fail" ? BAD : AMBER);
  // On a phone, the titles would push the limit and the failures off the screen.
  const isNarrow = byId("margins").clientWidth < 640;
  const trace = {
    mode: "markers",
    x: marks.map((mark) => onScale(mark.share)),
    y: marks.map(({ label, short }) => inert(isNarrow ? short.slice(0, 20) : label)),
    hovertext: marks.map((mark) => `${inert(mark.label)}<br>${inert(mark.name)}: ${inWords(mark.share)}`),
    hoverinfo: "text",
    marker: {
      color: marks.map(colour),
      symbol: marks.map((mark) => (mark.share <= 1 ? "circle" : "diamond")),
      size: marks.map((mark) => (mark.share <= 1 ? 8 : 12)),
      opacity: marks.map((mark) => (mark.share <= 1 ? 0.45 : 1)),
    },
  };
  const values = marks.toSorted((a, b) => b.share - a.share).map((mark) => [mark.label, mark.name, inWords(mark.share)]);
  draw("margins", [trace], {
    height: 60 + 24 * rows.length,
    xaxis: { ...SHARE_AXIS, side: "top" },
    yaxis: { type: "category", range: [rows.length - 0.5, -0.5] },
    shapes: [rule("x", 1, BAD)],
  }, [["Requirement", "Op or check", "Error"], values]);
}

function drawDrift({ dates, commits, outcomes, changes }, unit, lines) {
  const words = { share: inWords, seconds: (s) => `${+(1e3 * s).toPrecision(3)} ms`, ratio: (r) => `${r}×` };
  const place = { share: onScale, seconds: (s) => s && 1e3 * s, ratio: (r) => r };
  const when = (at) => `${dates[at].slice(0, 10)} ${inert(commits[at])}`;
  const traces = Object.entries(lines).map(([name, values]) => ({
    name: inert(name),
    mode: "lines+markers",
    x: dates,
    y: values.map(place[unit]),
    hovertext: values.map((v, at) => (v === null ? "" : `${inert(name)}: ${words[unit](v)}<br>${when(at)}`)),
    hoverinfo: "text",
    connectgaps: true,
    marker: { size: dates.length > 60 ? 3 : 6 },
    line: { width: 1.5 },
  }));
  const axes = { share: SHARE_AXIS, seconds: { rangemode: "tozero", ticksuffix: " ms" }, ratio: ratioAxis(traces, "y") };
  const looks = outcomes.map((outcome) => OUTCOMES[outcome] ?? UNDECIDED);
  traces.push({
    mode: "markers",
    x: dates,
    y: dates.map(() => 0),
    yaxis: "y2",
    showlegend: false,
    hovertext: outcomes.map((outcome, at) => `${outcome}<br>${when(at)}`),
    hoverinfo: "text",
    marker: {
      color: looks.map(([color]) => color),
      symbol: looks.map(([, symbol]) => symbol),
      size: outcomes.map((outcome) => (outcome === "passed" ? 7 : 11)),
      opacity: 1,
    },
  });
  const references = { share: [rule("y", 1, BAD)], seconds: [], ratio: [rule("y", 1, GREY)] };
  const news = (at) => Object.values(changes.find((change) => change.at === at)?.new ?? {}).join(", ");
  const inRow = (at) => Object.values(lines).map((values) => (values[at] === null ? "" : words[unit](values[at])));
  const values = dates.map((date, at) => [date.slice(0, 10), ...inRow(at), outcomes[at], commits[at], news(at)]);
  draw("drift", traces, {
    height: 440,
    showlegend: true,
    xaxis: { type: "date" },
    yaxis: { ...axes[unit], domain: [0, 0.9] },
    yaxis2: { domain: [0.92, 1], visible: false, fixedrange: true },
    shapes: [...references[unit], ...changes.map(({ at }) => rule("x", dates[at], GREY, "dash"))],
    annotations: changes.map((change) => ({
      x: dates[change.at], y: 0.9, yref: "paper", xanchor: "right", yanchor: "top", textangle: -90,
      text: Object.keys(change.new).join(", "), hovertext: inert(news(change.at)), showarrow: false, font: { color: GREY },
    })),
  }, [["Date", ...Object.keys(lines), "Outcome", "Commit", "Changed"], values.reverse()]);
}

function offerDrift(drift) {
  const [group, series] = [byId("group"), byId("series")];
  const options = (names) => names.map((name) => new Option(name, name));
  group.replaceChildren(...options(drift.groups.map(({ title }) => title)));
  followAddress({ show: group, of: series }, (choose, address) => {
    group.selectedIndex = 0;
    choose("show", group);
    const { unit, charts } = drift.groups[group.selectedIndex];
    series.replaceChildren(...options(Object.keys(charts)));
    choose("of", series);
    drawDrift(drift, unit, charts[series.value]);
    if (address.has("show")) byId("choices").scrollIntoView();
  });
}

function drawRatios(id, traces, values) {
  const rows = values[1].length;
  draw(id, traces, {
    height: 90 + 20 * rows,
    xaxis: { ...ratioAxis(traces, "x"), side: "top" },
    yaxis: { type: "category", range: [rows - 0.5, -0.5], dtick: 1 },
    shapes: [rule("x", 1, GREY)],
  }, values);
}

function drawSolvers(ratios) {
  const values = Object.values(ratios);
  const trace = {
    mode: "markers",
    x: values.map(([median]) => median),
    y: Object.keys(ratios).map(inert),
    ends: values.flat(),
    error_x: {
      symmetric: false,
      array: values.map(([median, , high]) => high - median),
      arrayminus: values.map(([median, low]) => median - low),
    },
    hovertext: values.map(([median, low, high]) => `${median}× (${low} to ${high})`),
    hoverinfo: "text",
  };
  const rows = Object.entries(ratios).map(([title, [median, low, high]]) => [title, median, `${low} to ${high}`]);
  drawRatios("ratios", [trace], [["Work", "Hybrid / on-device", "95% interval"], rows]);
}

function compare(a, b) {
  const paired = (part, absent) =>
    Object.keys({ ...a[part], ...b[part] }).map((key) => [key, a[part][key] ?? absent, b[part][key] ?? absent]);
  const shared = (part) => paired(part, null).filter(([, x, y]) => x !== null && y !== null);
  const isStale = (side) => side.isStale || isPast(side.freshUntil);
  const names = [a, b].map((side) => side.name + (isStale(side) ? " (stale)" : ""));
  const good = [a, b].some(isStale) ? GREY : GOOD;
  fillTable(byId("facts"), ["", ...names], paired("facts", "none"));
  const differences = paired("requirements", "not run").filter(([, x, y]) => x !== y);
  fillTable(byId("differences"), ["Requirement", ...names], differences);

  const margins = shared("margins");
  const fails = (side, name, share) => share > 1 && side.failing.some((number) => name.endsWith(`(${number})`));
  const colour = ([name, x, y]) => (fails(a, name, x) || fails(b, name, y) ? BAD : Math.max(x, y) > 1 ? AMBER : good);
  const [first, second] = names.map(inert);
  const trace = {
    mode: "markers",
    x: margins.map(([, x]) => onScale(x)),
    y: margins.map(([, , y]) => onScale(y)),
    hovertext: margins.map(([name, x, y]) => `${inert(name)}<br>${first}: ${inWords(x)}<br>${second}: ${inWords(y)}`),
    hoverinfo: "text",
    marker: { size: 7, opacity: 0.6, color: margins.map(colour) },
  };
  const diagonal = { type: "line", x0: 1e-3, y0: 1e-3, x1: 100, y1: 100, line: { color: GREY, width: 1 } };
  const apart = ([, x, y]) => Math.abs(Math.log(onScale(x) / onScale(y)));
  const values = margins.toSorted((p, q) => apart(q) - apart(p)).map(([name, x, y]) => [name, inWords(x), inWords(y)]);
  draw("both-margins", [trace], {
    height: 460,
    xaxis: { ...SHARE_AXIS, title: { text: first } },
    yaxis: { ...SHARE_AXIS, title: { text: second } },
    shapes: [diagonal, rule("x", 1, BAD), rule("y", 1, BAD)],
  }, [["Op or check", ...names], values]);

  const cases = shared("seconds").filter(([, x, y]) => (x.device && y.device) || (x.hybrid && y.hybrid));
  const solvers = ["device", "hybrid", "device64"].map((name) => ({
    name,
    mode: "markers",
    x: cases.map(([, x, y]) => y[name] / x[name] || null),
    y: cases.map(([title]) => inert(title)),
    hovertemplate: "%{x:.3r}×",
  }));
  const times = cases.map(([title], at) => [title, ...solvers.map(({ x }) => x[at]?.toPrecision(3) ?? "")]);
  drawRatios("both-times", solvers, [["Work", ...solvers.map(({ name }) => name)], times]);
}

if (byId("facts")) {
  const [a, b] = [byId("a"), byId("b")];
  followAddress({ a, b }, (choose) => {
    [a.selectedIndex, b.selectedIndex] = [0, Math.min(1, data.length - 1)];
    choose("a", a);
    choose("b", b);
    compare(data[a.selectedIndex], data[b.selectedIndex]);
  });
}
if (byId("margins")) drawMargins(data.margins);
if (byId("ratios")) drawSolvers(data.ratios);
if (byId("drift")) offerDrift(data.drift);
