// Adjusts asv's pages.
"use strict";

const plot = $.plot;
$.plot = Object.assign((place, data, options) => {
  // A graph that the user has left is still redrawn, and flot throws if it has no size.
  if (!$(place).width()) place = $("<div>").css({ width: 600, height: 400 });
  // A tile draws lines alone, so one with a single commit would be blank.
  options.series = { points: { show: true, radius: 2 }, ...options.series };
  if (options.yaxis?.ticks?.length === 0) options.yaxis.autoscaleMargin = 0.3;
  return plot(place, data, options);
}, plot);

// A graph opens on its first eight lines, which leave out the solvers that are compared.
// It now opens on those, at one size.
const OPENS_ON = { solver: ["'device'", "'hybrid'"] };
$(document).on("click", "a.benchmark-container", (event) => {
  const name = event.currentTarget.hash.slice(1);
  const { param_names: axes, params: values } = $.asv.main_json.benchmarks[name];
  const params = {};
  axes.forEach((axis, place) => {
    const wanted = values[place].filter((value) => OPENS_ON[axis]?.includes(value));
    const others = axis === "size" ? [values[place][values[place].length >> 1]] : values[place];
    params[`p-${axis}`] = wanted.length ? wanted : others;
  });
  event.preventDefault();
  location.hash = $.asv.format_hash_string({ location: [name], params }) + "&y-axis-scale=log";
});

// A click on a point opens its commit, which has an address only if asv.conf.json gives one.
const openTab = window.open;
window.open = (address, ...rest) => (/^https?:/.test(address) ? openTab(address, ...rest) : null);

$(() => {
  $("#nav ul").prepend('<li><a id="way-back" href="../index.html">← Dashboard</a></li>');
  $("#nav .navbar-text").parent().hide();
});
