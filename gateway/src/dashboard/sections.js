// Draws a status.

import { Strip } from "./strip.js";
import { bad, counted, duration, element, grid, key, Palette, rate, show, size } from "./text.js";

/** @import { Group, Member, Range, Sink, Status, Table } from "./status.d.ts" */
/** @import { Cell } from "./strip.js" */
/** @import { Content } from "./text.js" */

/** The filter reaches the rest. */
const TABLES_SHOWN_MAX = 200;
const HANDOFFS_SHOWN = 5;
const PROBLEMS_SHOWN = 8;

const nodePalette = new Palette();

/** @type {(id: string) => HTMLElement} */
export const part = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** A table or a group. It outlives each status, so that its strip keeps the focus. */
class Panel {
  summary = element("span", "faint");
  foot = element("div", "sides");
  palette = new Palette();

  /** @param {string} name */
  constructor(name) {
    this.strip = new Strip(name);
    const heading = element("div", "heading", element("h3", "", name), this.summary);
    this.article = element("article", "", heading, ...this.strip.elements, this.foot);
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
  const [parent, before] = [part(id), panels[id]];
  panels[id] = new Map(items.map(({ name }) => [name, before.get(name) ?? new Panel(name)]));
  before.forEach((panel, name) => panels[id].has(name) || panel.article.remove());
  [...panels[id].values()].forEach((panel, index) => {
    const next = parent.children[index] ?? null;
    if (next !== panel.article) parent.insertBefore(panel.article, next);
    draw(panel, items[index]);
  });
}

/** @type {(status: Status) => string | null} Why nothing is being read from PostgreSQL. */
function sourceProblem({ source }) {
  if (source.detached) return "it is detached";
  return source.problem ?? (source.received === null ? "no reader is reporting" : null);
}

/** @type {(range: Range) => boolean} */
const isServed = (range) =>
  [range.owner, ...range.standbys].some((node) => node !== null && !range.not_ready.includes(node));

/** @type {(sink: Sink) => string | null} */
const sinkProblem = (sink) =>
  sink.problem ?? (sink.behind_horizon ? "it is behind the replay horizon" : null) ??
    (sink.active.length === 0 ? "no instance is active" : null);

/** @type {(status: Status) => Group[]} */
const caches = ({ groups, sinks }) =>
  groups.filter((group) => sinks.every((sink) => sink.name !== group.name));

/** @type {(status: Status) => string[]} */
export function problemsOf(status) {
  /** @type {(subject: string, problem: string | null | false) => string[]} */
  const about = (subject, problem) => problem ? [`${subject}: ${problem}`] : [];
  /** @type {(count: number, lack: string) => string | false} */
  const ranges = (count, lack) => count > 0 && `${counted(count, "range")} with ${lack}`;
  return [
    ...about("The source is not being read", sourceProblem(status)),
    ...status.coordinators.flatMap(({ address, heard }) =>
      about(`Coordinator ${address}`, !heard && "not heard from")
    ),
    ...status.nodes.flatMap((node) => [
      ...about(`Node ${node.name}`, node.live ? node.cut_off && "cut off from the reader" : "down"),
      ...about(`Node ${node.name}`, node.disk_problem),
    ]),
    ...status.tables.flatMap((table) => {
      const unserved = table.ranges.filter((range) => !isServed(range)).length;
      return about(`Table ${table.name}`, table.problem ?? ranges(unserved, "no ready replica"));
    }),
    ...caches(status).flatMap((group) => {
      const unowned = group.ranges.filter((range) => range.owner === null).length;
      const stuck = group.members.find((member) => member.problem !== null)?.problem;
      return about(`Group ${group.name}`, stuck ?? ranges(unowned, "no owner"));
    }),
    ...status.sinks.flatMap((sink) => about(`Sink ${sink.name}`, sinkProblem(sink))),
  ];
}

/** @param {Status} status */
function drawSource(status) {
  const { source } = status;
  const problem = sourceProblem(status);
  /** @type {[string, Content][]} */
  const facts = [
    ["State", problem === null ? `streaming to ${source.reader}` : bad("not streaming")],
    ["End of its WAL", source.end ?? "?"],
    ["Received", `${source.received ?? "?"}, ${size(source.lag_bytes)} behind`],
    ["Acknowledged", source.acknowledged ?? "?"],
    ["Retained WAL", size(source.retained_wal_bytes)],
    ["History", `${source.history ?? "none yet"}, ${source.histories_lost} lost`],
  ];
  const entries = facts.map(([name, value]) => [element("dt", "", name), element("dd", "", value)]);
  show(part("source"), ...entries.flat());
}

/** @type {(node: Member) => Content} */
function nodeState(node) {
  if (!node.live) return bad("down");
  if (node.cut_off) return bad("cut off");
  if (node.draining) return "draining";
  return node.loading.length > 0 ? `loading ${counted(node.loading.length, "table")}` : "live";
}

/** @param {Status} status */
function drawNodes(status) {
  const ranges = status.tables.flatMap((table) => table.ranges);
  const owned = Map.groupBy(ranges, (range) => range.owner);
  const rows = status.nodes.map((node) => [
    nodePalette.label(node.name),
    nodeState(node),
    node.zone === null ? node.address : `${node.address} (${node.zone})`,
    String(owned.get(node.name)?.length ?? 0),
    size(node.lag_bytes),
    node.live ? size(node.log_bytes) : "?",
  ]);
  show(part("nodes"), grid(["Name", "State", "Address", "Owns", "Lag", "Log"], rows, "None."));
  const coordinators = status.coordinators.flatMap(({ address, role, heard }, index) => [
    index === 0 ? " " : ", ",
    heard ? `${address} (${role})` : bad(`${address} (silent)`),
  ]);
  show(part("coordinators"), element("span", "faint", "Coordinators"), ...coordinators);
}

/** @type {(range: Range, owner: Member | undefined, isFed: boolean) => Cell} */
function rangeCell(range, owner, isFed) {
  /** @type {(node: string) => string} */
  const marked = (node) => range.not_ready.includes(node) ? `${node} (not ready)` : node;
  const isCurrent = isFed && owner !== undefined && owner.live && !owner.cut_off;
  const [from, changes] = [`from ${key(range.start)}`, rate(range.changes_per_second)];
  const lag = isCurrent ? `lag ${size(owner.lag_bytes)}` : "STALE";
  return {
    id: JSON.stringify(range.start),
    owner: range.owner,
    hue: nodePalette.hue(range.owner ?? ""),
    isReady: isCurrent && !range.not_ready.includes(owner.name),
    rate: range.changes_per_second ?? 0,
    label: `${from.replace(/\s+/g, " ")}\n${range.owner ?? "no owner"}, epoch …${
      String(range.epoch).slice(-4)
    }\n${changes}, ${lag}`,
    detail: [
      from,
      `owner ${range.owner === null ? "none" : marked(range.owner)}`,
      `standby ${range.standbys.map(marked).join(", ") || "none"}`,
      `epoch ${range.epoch}`,
      size(range.bytes),
      `${changes} changes`,
      lag,
      ...(range.moving ? ["moving"] : []),
    ].join(" · "),
  };
}

/** @type {(status: Status, filter: string) => void} */
function drawTables(status, filter) {
  const nodes = new Map(status.nodes.map((node) => [node.name, node]));
  const isFed = sourceProblem(status) === null;
  const wanted = status.tables.filter(({ name }) => name.toLowerCase().includes(filter));
  /** @type {(panel: Panel, table: Table) => void} */
  const draw = (panel, { name, problem, ranges }) => {
    const bytes = ranges.reduce((sum, range) => sum + (range.bytes ?? 0), 0);
    const changes = ranges.reduce((sum, range) => sum + (range.changes_per_second ?? 0), 0);
    const load = status.nodes.flatMap((node) => node.loading).find((load) => load.table === name);
    const facts = [counted(ranges.length, "range"), size(bytes), `${rate(changes)} changes`];
    if (load) facts.push(load.activity);
    show(
      panel.summary,
      problem === null ? facts.join(" · ") : bad(`cannot be watched: ${problem}`),
    );
    panel.strip.update(
      ranges.map((range) => rangeCell(range, nodes.get(range.owner ?? ""), isFed)),
    );
  };
  drawPanels("tables", wanted.slice(0, TABLES_SHOWN_MAX), draw);
  const shown = Math.min(wanted.length, TABLES_SHOWN_MAX);
  const all = status.tables.length;
  show(part("tables-title"), shown === all ? "Tables" : `Tables, ${shown} of ${all}`);
}

/** @type {(panel: Panel, group: Group, isFed: boolean) => void} */
function drawGroup(panel, { members, ranges, handoffs }, isFed) {
  const { palette } = panel;
  const stuck = new Set(members.filter((it) => it.problem !== null).map((it) => it.address));
  palette.keep(members.map((member) => member.address));
  show(panel.summary, `${counted(members.length, "member")} · ${counted(ranges.length, "range")}`);
  panel.strip.update(ranges.map((range) => {
    const state = range.next === null ? range.state : `${range.state}, to ${range.next}`;
    const [from, owner] = [`from ${key(range.start)}`, range.owner ?? "no owner"];
    return {
      id: JSON.stringify(range.start),
      owner: range.owner,
      hue: palette.hue(range.owner ?? ""),
      isReady: isFed && range.owner !== null && !stuck.has(range.owner),
      rate: range.load ?? 0,
      label: `${from.replace(/\s+/g, " ")}\n${owner}\n${state}`,
      detail: [from, owner, state, `epoch ${range.epoch}`, size(range.bytes), rate(range.load)]
        .join(" · "),
    };
  }));
  const memberRows = members.map((member) => [
    palette.label(member.address),
    member.problem === null ? member.state : bad(member.problem),
    String(member.ranges),
    size(member.bytes),
    rate(member.load),
  ]);
  const handoffRows = handoffs.slice(-HANDOFFS_SHOWN).reverse().map((handoff) => [
    handoff.seconds_ago === null ? "earlier" : `${duration(handoff.seconds_ago)} ago`,
    key(handoff.start),
    `${handoff.from ?? "nobody"} → ${handoff.to ?? "nobody"}`,
    handoff.cause === "expired" ? bad(handoff.cause) : handoff.cause,
  ]);
  show(
    panel.foot,
    element("div", "", grid(["Member", "State", "Owns", "Size", "Load"], memberRows, "")),
    element("div", "", grid(["Handoff", "Range from", "Owner", "Cause"], handoffRows, "")),
  );
}

/** @param {Status} status */
function drawSinks({ sinks }) {
  const rows = sinks.map((sink) => {
    const problem = sinkProblem(sink);
    const age = sink.lag_bytes === null || sink.lag_seconds === null
      ? ""
      : `, ${duration(sink.lag_seconds)}`;
    return [
      sink.name,
      sink.tables.join(", "),
      problem === null ? sink.active.join(", ") : bad(problem),
      sink.version === null ? "no cursor yet" : size(sink.lag_bytes) + age,
    ];
  });
  show(part("sinks"), grid(["Name", "Tables", "Active", "Lag"], rows, "None is running."));
}

/** @param {Status} status */
function drawResyncs({ resyncs }) {
  const rows = resyncs.map(({ table, reason, count, seconds_ago }) => [
    `${duration(seconds_ago)} ago`,
    table,
    reason,
    String(count),
  ]);
  show(part("resyncs"), grid(["Latest", "Table", "Reason", "Served"], rows, "None."));
}

/** @type {(status: Status, filter: string) => void} */
export function draw(status, filter) {
  const problems = problemsOf(status);
  const more = problems.splice(PROBLEMS_SHOWN).length;
  if (more > 0) problems.push(`And ${more} more.`);
  show(part("problems"), ...problems.map((problem) => element("li", "", problem)));
  nodePalette.keep(status.nodes.map((node) => node.name));
  drawSource(status);
  drawNodes(status);
  drawTables(status, filter.trim().toLowerCase());
  drawPanels(
    "groups",
    caches(status),
    (panel, group) => drawGroup(panel, group, sourceProblem(status) === null),
  );
  drawSinks(status);
  drawResyncs(status);
}
