// A site outlives its last build when a fleet's CI stops, so the reader's clock also ages results.
"use strict";

const isPast = (date) => Date.parse(date) < Date.now();

for (const results of document.querySelectorAll("[data-fresh-until]")) {
  if (!isPast(results.dataset.freshUntil)) continue;
  results.classList.add("stale");
  document.getElementById("gone-stale")?.removeAttribute("hidden");
  for (const badge of results.querySelectorAll(".outcome .badge.passed")) badge.textContent = "stale";
}
