// Asks for the status once a second, and never lets an old one pass for the present.

import { drawGroups, drawTables } from "./panels.js";
import { drawNodes, drawProblems, drawResyncs, drawSinks, drawSource } from "./sections.js";
import { counted, duration, element, part, show } from "./text.js";

/** @import { Status } from "./status.d.ts" */

const POLL_MILLIS = 1000;
const REQUEST_MILLIS_MAX = 8000;
const STALE_MILLIS = 3500;
const LINKS_MAX = 5;
const TABLES_PER_PAGE = 200;

const filter = /** @type {HTMLInputElement} */ (part("filter"));
/** @type {{ status: Status, askedAt: number } | null} */
let last = null;
/** @type {string | null} Why the last request failed. */
let failure = null;
let tablesShown = TABLES_PER_PAGE;

/** @returns {Promise<Status>} */
async function fetchStatus() {
  const response = await fetch("v1/status", { signal: AbortSignal.timeout(REQUEST_MILLIS_MAX) })
    .catch(() => Promise.reject(new Error("this node does not answer")));
  const body = await response.json().catch(() => null);
  if (response.ok && body !== null) return body;
  throw new Error(body?.error?.message ?? `the answer was HTTP ${response.status}`);
}

/** @type {(status: Status) => HTMLElement[]} */
function linksToOthers(status) {
  const others = status.nodes.filter((node) => node.live && node.address !== location.host);
  return others.slice(0, LINKS_MAX).map((node) => {
    const link = element("a", "", `Try ${node.name}`);
    link.setAttribute("href", `${location.protocol}//${node.address}/`);
    return link;
  });
}

/** @param {Status} status */
function draw(status) {
  drawProblems(status);
  drawSource(status);
  drawNodes(status);
  drawSinks(status);
  drawGroups(status);
  drawResyncs(status);
  drawTables(status, filter.value, tablesShown);
}

/** The verdict is the cluster's. The page only decides whether it is still current. */
function drawVerdict() {
  // The wall clock, since the page's own stops while the machine sleeps.
  const age = last === null ? Infinity : Math.abs(Date.now() - last.askedAt);
  const isStale = failure !== null || age > STALE_MILLIS;
  const problems = last?.status.problems.length ?? 0;
  const health = last?.status.healthy ? "Healthy" : counted(problems, "problem");
  const verdict = isStale ? (last === null ? "No status" : "Stale") : health;
  document.body.classList.toggle("stale", isStale);
  document.title = `${verdict} · watchd`;
  show(part("verdict"), verdict);
  part("verdict").classList.toggle("bad", verdict !== "Healthy");
  show(part("age"), last === null ? "" : isStale ? `as of ${duration(age / 1000)} ago` : "live");
  part("outage").hidden = !isStale;
  if (isStale) {
    const why = `This page is not up to date: ${failure ?? "no answer has come"}.`;
    show(part("outage"), why, ...(last === null ? [] : linksToOthers(last.status)));
  }
}

async function poll() {
  const askedAt = Date.now();
  try {
    const status = await fetchStatus();
    draw(status);
    last = { status, askedAt };
    failure = null;
  } catch (error) {
    failure = error instanceof Error ? error.message : String(error);
  }
  drawVerdict();
  setTimeout(poll, POLL_MILLIS);
}

// The filter is kept in the address, so that it survives a reload and can be shared.
filter.value = new URLSearchParams(location.search).get("filter") ?? "";
filter.addEventListener("input", () => {
  const address = new URL(location.href);
  address.search = filter.value && String(new URLSearchParams({ filter: filter.value }));
  history.replaceState(null, "", address);
  if (last !== null) draw(last.status);
});
part("more").addEventListener("click", () => {
  tablesShown += TABLES_PER_PAGE;
  if (last !== null) draw(last.status);
});
document.addEventListener("visibilitychange", drawVerdict);
setInterval(drawVerdict, POLL_MILLIS);
poll();
