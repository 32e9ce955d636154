// A key space as a row of ranges. It is one stop for Tab, however many ranges it has.

import { element, show } from "./text.js";

/**
 * @typedef {object} Cell
 * @property {string} id The same for as long as the range starts at the same key.
 * @property {string | null} owner
 * @property {string} hue
 * @property {boolean} isTroubled
 * @property {number} rate
 * @property {string} label For when there is room.
 * @property {string} detail
 */

const LABELLED_MAX = 12;
/** More than these may not fit one line, and are all given the same width. */
const STRETCHED_MAX = 64;
const PAGE_CELLS = 50;
/** For how long a range that has changed hands is outlined. */
const MOVED_MILLIS = 5000;

let strips = 0;

export class Strip {
  #id = `strip-${strips++}`;
  #list = element("div", "strip");
  #detail = element("p", "detail");
  /** @type {Cell[]} */
  #cells = [];
  /** @type {string | null} */
  #selected = null;
  /** @type {Map<string, { owner: string | null, movedAt: number }>} */
  #owners = new Map();
  elements = [this.#list, this.#detail];

  /** @param {string} name */
  constructor(name) {
    this.#list.tabIndex = 0;
    this.#list.role = "listbox";
    this.#list.ariaLabel = `Ranges of ${name}`;
    this.#list.ariaOrientation = "horizontal";
    this.#list.addEventListener("focus", () => this.#select(Math.max(0, this.#index())));
    this.#list.addEventListener("keydown", (event) => this.#step(event));
    this.#list.addEventListener("pointerover", (event) => {
      const index = [...this.#list.children].findIndex((child) => child === event.target);
      if (index >= 0) this.#select(index);
    });
  }

  /** @param {Cell[]} cells */
  update(cells) {
    const now = performance.now();
    const isDense = cells.length > LABELLED_MAX;
    const busiest = cells.reduce((most, cell) => Math.max(most, cell.rate), 1);
    this.#cells = cells;
    this.#owners = new Map(cells.map(({ id, owner }) => {
      const known = this.#owners.get(id) ?? { owner, movedAt: -Infinity };
      return [id, known.owner === owner ? known : { owner, movedAt: now }];
    }));
    this.#list.hidden = cells.length === 0;
    this.#list.classList.toggle("dense", isDense);
    this.#list.classList.toggle("wrapped", cells.length > STRETCHED_MAX);
    while (this.#list.children.length > cells.length) this.#list.lastChild?.remove();
    cells.forEach((cell, index) => {
      const range = /** @type {HTMLElement} */ (this.#list.children[index] ?? this.#add(index));
      const movedAt = this.#owners.get(cell.id)?.movedAt ?? -Infinity;
      range.classList.toggle("unowned", cell.owner === null);
      range.classList.toggle("troubled", cell.isTroubled);
      range.classList.toggle("moved", now - movedAt < MOVED_MILLIS);
      range.style.setProperty("--hue", cell.hue);
      range.style.setProperty("--rate", String(cell.rate / busiest));
      range.ariaLabel = cell.detail;
      range.textContent = isDense ? "" : cell.label;
    });
    this.#select(this.#index());
  }

  /** @type {(index: number) => HTMLElement} */
  #add(index) {
    const range = element("div", "range");
    range.id = `${this.#id}-${index}`;
    range.role = "option";
    return this.#list.appendChild(range);
  }

  /** @returns {number} -1 if none is selected. */
  #index() {
    return this.#cells.findIndex((cell) => cell.id === this.#selected);
  }

  /** @param {number} index */
  #select(index) {
    const range = this.#list.children[index];
    this.#list.querySelector("[aria-selected]")?.removeAttribute("aria-selected");
    range?.setAttribute("aria-selected", "true");
    this.#list.setAttribute("aria-activedescendant", range?.id ?? "");
    this.#selected = this.#cells[index]?.id ?? null;
    show(this.#detail, this.#cells[index]?.detail ?? "");
  }

  /** @param {KeyboardEvent} event */
  #step(event) {
    const last = this.#cells.length - 1;
    /** @type {Record<string, number | undefined>} */
    const steps = {
      ArrowLeft: -1,
      ArrowRight: 1,
      PageUp: -PAGE_CELLS,
      PageDown: PAGE_CELLS,
      Home: -Infinity,
      End: Infinity,
    };
    const step = steps[event.key];
    if (step === undefined || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const index = Math.min(last, Math.max(0, this.#index() + step));
    this.#select(index);
    this.#list.children[index]?.scrollIntoView({ block: "nearest" });
  }
}
