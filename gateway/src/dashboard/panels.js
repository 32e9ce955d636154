// Draws the tables and the cache groups, each as a strip of its ranges.

import { Strip } from "./strip.js";
import {
  bad,
  counted,
  duration,
  element,
  grid,
  key,
  lagText,
  nodePalette,
  Palette,
  part,
  rate,
  show,
  size,
  state,
  troubleFirst,
  whole,
} from "./text.js";

/** @import { Group, Health, Range, Status, Table } from "./status.d.ts" */
/** @import { Cell } from "./strip.js" */

/** With more tables than these, each takes one line. */
const ROOMY_TABLES_MAX = 8;
const HANDOFFS_SHOWN = 5;

/** A table or a group. It outlives each status, so that its strip keeps the focus. */
class Panel {
  summary = element("span", "summary");
  foot = element("div", "sides");
  palette = new Palette();

  /** @param {string} name */
  constructor(name) {
    this.strip = new Strip(name);
    const heading = element("div", "heading", element("h3", "", name), this.summary);
    const ranges = element("div", "ranges", ...this.strip.elements);
    this.article = element("article", "", heading, ranges, this.foot);
  }

  /** @type {(health: Health, facts: string[]) => void} */
  summarize(health, facts) {
    const all = health.lag_seconds === null ? facts : [`lag ${lagText(health)}`, ...facts];
    show(this.summary, state(health), ...all.flatMap((fact) => [" · ", whole(fact)]));
  }
}

/** @type {Record<string, Map<string, Panel>>} */
const panels = { tables: new Map(), groups: new Map() };

/**
 * @template {{ name: string }} T
 * @param {string} id
 * @param {T[]} items
 * @param {(panel: Panel, item: T) => void} draw
 */
function drawPanels(id, items, draw) {
  const parent = part(id);
  const before = panels[id];
  panels[id] = new Map(items.map(({ name }) => [name, before.get(name) ?? new Panel(name)]));
  before.forEach((panel, name) => panels[id].has(name) || panel.article.remove());
  [...panels[id].values()].forEach((panel, index) => {
    const next = parent.children[index] ?? null;
    if (next !== panel.article) parent.insertBefore(panel.article, next);
    draw(panel, items[index]);
  });
}

/** @type {(range: Range) => Cell} */
function rangeCell(range) {
  /** @type {(node: string) => string} */
  const marked = (node) => range.not_ready.includes(node) ? `${node} (not ready)` : node;
  const from = `from ${key(range.start)}`;
  const changes = rate(range.changes_per_second);
  const lag = `lag ${lagText(range)}`;
  const owner = `${range.owner ?? "no owner"}, epoch …${String(range.epoch).slice(-4)}`;
  const standing = range.severity > 0 ? range.state.toUpperCase() : lag;
  return {
    id: JSON.stringify(range.start),
    owner: range.owner,
    hue: nodePalette.hue(range.owner ?? ""),
    isTroubled: range.severity > 0,
    rate: range.changes_per_second ?? 0,
    label: `${from.replace(/\s+/g, " ")}\n${owner}\n${changes}, ${standing}`,
    detail: [
      from,
      `owner ${range.owner === null ? "none" : marked(range.owner)}`,
      `standby ${range.standbys.map(marked).join(", ") || "none"}`,
      range.moving ? `${range.state}, moving` : range.state,
      `epoch ${range.epoch}`,
      size(range.bytes),
      `${changes} changes`,
      lag,
    ].join(" · "),
  };
}

/** @type {(panel: Panel, table: Table) => void} */
function drawTable(panel, table) {
  const { ranges } = table;
  const bytes = ranges.reduce((sum, range) => sum + (range.bytes ?? 0), 0);
  const changes = ranges.reduce((sum, range) => sum + (range.changes_per_second ?? 0), 0);
  const facts = [counted(ranges.length, "range"), size(bytes), `${rate(changes)} changes`];
  panel.summarize(table, ranges.length > 0 ? facts : []);
  panel.strip.update(ranges.map(rangeCell));
  show(panel.foot, ...(table.problem === null ? [] : [element("div", "error", table.problem)]));
}

/**
 * A name as the filter compares it. SQL's quotes may be typed or not, and phones curl them.
 * @type {(text: string) => string}
 */
const plain = (text) => text.replace(/["“”]/g, "").replace(/[‘’]/g, "'").normalize().toLowerCase();

/** @type {(status: Status, filter: string, limit: number) => void} */
export function drawTables({ tables }, filter, limit) {
  const wanted = tables.filter(({ name }) => plain(name).includes(plain(filter.trim())));
  const shown = troubleFirst(wanted).slice(0, limit);
  drawPanels("tables", shown, drawTable);
  part("tables").classList.toggle("compact", shown.length > ROOMY_TABLES_MAX);
  const isWhole = shown.length === tables.length;
  show(part("tables-title"), isWhole ? "Tables" : `Tables, ${shown.length} of ${tables.length}`);
  part("more").hidden = shown.length === wanted.length;
  show(part("more"), `Show more (${(wanted.length - shown.length).toLocaleString()} left)`);
}

/** @type {(panel: Panel, group: Group & Health) => void} */
function drawGroup(panel, group) {
  const { members, ranges, handoffs } = group;
  const { palette } = panel;
  palette.keep(members.map((member) => member.address));
  panel.summarize(group, [counted(members.length, "member"), counted(ranges.length, "range")]);
  panel.strip.update(ranges.map((range) => {
    const step = range.next === null ? range.state : `${range.state}, to ${range.next}`;
    const from = `from ${key(range.start)}`;
    const owner = range.owner ?? "no owner";
    const lag = range.health === null ? [] : [`lag ${lagText(range.health)}`];
    const facts = [`epoch ${range.epoch}`, size(range.bytes), rate(range.load), ...lag];
    return {
      id: JSON.stringify(range.start),
      owner: range.owner,
      hue: palette.hue(range.owner ?? ""),
      isTroubled: (range.health?.severity ?? 0) > 0,
      rate: range.load ?? 0,
      label: `${from.replace(/\s+/g, " ")}\n${owner}\n${step}`,
      detail: [from, owner, step, ...facts].join(" · "),
    };
  }));
  const memberRows = members.map((member) => [
    palette.label(member.address),
    member.problem === null ? member.state : bad(member.problem),
    String(member.ranges),
    whole(size(member.bytes)),
    whole(rate(member.load)),
  ]);
  const handoffRows = handoffs.slice(-HANDOFFS_SHOWN).reverse().map((handoff) => [
    whole(handoff.seconds_ago === null ? "earlier" : `${duration(handoff.seconds_ago)} ago`),
    key(handoff.start),
    `${handoff.from ?? "nobody"} → ${handoff.to ?? "nobody"}`,
    handoff.cause,
  ]);
  show(
    panel.foot,
    element("div", "rows", grid(["Member", "State", "Owns", "Size", "Load"], memberRows, "")),
    element("div", "rows", grid(["Handoff", "Range from", "Owner", "Cause"], handoffRows, "")),
  );
}

/** @param {Status} status */
export function drawGroups({ groups }) {
  const caches = groups.flatMap((group) => group.health ? [{ ...group, ...group.health }] : []);
  drawPanels("groups", troubleFirst(caches), drawGroup);
}
