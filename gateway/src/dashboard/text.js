// Elements and words. A string only ever becomes a text node.

/** @typedef {string | Node} Content */

/**
 * @param {string} tag
 * @param {string} className
 * @param {...Content} contents
 * @returns {HTMLElement}
 */
export function element(tag, className, ...contents) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...contents);
  return made;
}

/**
 * Leaves what is there if it is equal, so that focus and selected text survive.
 * @param {Element} parent
 * @param {...Content} contents
 */
export function show(parent, ...contents) {
  const wanted = [...element("div", "", ...contents).childNodes];
  const shown = parent.childNodes;
  if (wanted.length !== shown.length || wanted.some((node, at) => !node.isEqualNode(shown[at]))) {
    parent.replaceChildren(...wanted);
  }
}

/**
 * @param {string[]} headings
 * @param {Content[][]} rows
 * @param {string} ifNone
 * @returns {HTMLElement}
 */
export function grid(headings, rows, ifNone) {
  if (rows.length === 0) return element("span", "faint", ifNone);
  /** @type {(tag: string, cells: Content[]) => HTMLElement} */
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  return element("table", "", row("th", headings), ...rows.map((cells) => row("td", cells)));
}

/** @type {(text: string) => HTMLElement} */
export const bad = (text) => element("span", "bad", text);

/** @type {(count: number, noun: string) => string} */
export const counted = (count, noun) =>
  `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

/** @type {(bytes: number | null) => string} */
export function size(bytes) {
  if (bytes === null) return "?";
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  const unit = ["B", "KiB", "MiB", "GiB", "TiB"][power];
  return `${(bytes / 1024 ** power).toFixed(power === 0 ? 0 : 1)} ${unit}`;
}

/** @type {(perSecond: number | null) => string} */
export const rate = (perSecond) => `${perSecond?.toLocaleString() ?? "?"}/s`;

/** @type {(seconds: number) => string} */
export function duration(seconds) {
  if (seconds < 120) return `${Math.floor(seconds)} s`;
  return seconds < 7200 ? `${Math.floor(seconds / 60)} min` : `${Math.floor(seconds / 3600)} h`;
}

/** @type {(start: string[]) => string} */
export function key(start) {
  if (start.length === 0) return "the start";
  return start.length === 1 ? start[0] : `(${start.join(", ")})`;
}

/** Gives each name a hue, which it keeps for as long as it is there. */
export class Palette {
  /** @type {Map<string, number>} */
  #places = new Map();

  /** @param {string[]} names */
  keep(names) {
    const present = new Set(names);
    // Taken before those that have gone are freed, so that a successor looks different.
    const taken = new Set(this.#places.values());
    let free = 0;
    for (const name of names.filter((name) => !this.#places.has(name))) {
      while (taken.has(free)) free += 1;
      this.#places.set(name, free++);
    }
    this.#places.forEach((_, name) => present.has(name) || this.#places.delete(name));
  }

  /** @type {(name: string) => string} */
  hue(name) {
    // Steps of the golden section, round all but the reds, which mean trouble.
    return String(70 + (170 + (this.#places.get(name) ?? 0) * 103) % 270);
  }

  /** @type {(name: string) => HTMLElement} */
  label(name) {
    const swatch = element("span", "swatch");
    swatch.style.setProperty("--hue", this.hue(name));
    return element("span", "", swatch, name);
  }
}
