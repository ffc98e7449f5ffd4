// Elements and figures. Strings only ever become text nodes, so a key's name cannot become markup.

/** @typedef {Node | string} Content */

/** @param {string} selector */
export const find = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

/** @type {(tag: string, className: string, ...content: Content[]) => HTMLElement} */
export function element(tag, className, ...content) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...content);
  return made;
}

/** @type {(tone: string, text: string) => HTMLElement} */
export const pill = (tone, text) => element("span", `pill ${tone}`, text);

/** @type {(name: string, value: Content, className?: string) => HTMLElement} */
export const term = (name, value, className = "") =>
  element("div", className, element("dt", "", name), element("dd", "", value));

/** @type {(tone: string, value: number, max: number, label: string) => HTMLElement} */
export const meter = (tone, value, max, label) =>
  Object.assign(element("progress", tone), { max, value, ariaLabel: label });

/**
 * Changes elements in place, so that focus and selected text survive a refresh.
 * @type {(parent: Node, children: Node[]) => void}
 */
export function update(parent, children) {
  for (const extra of [...parent.childNodes].slice(children.length)) extra.remove();
  children.forEach((child, position) => {
    const old = parent.childNodes[position];
    if (!old) parent.appendChild(child);
    else if (old.isEqualNode(child)) return;
    else if (old instanceof Element && child instanceof Element && old.tagName === child.tagName) patch(old, child);
    else old.replaceWith(child);
  });
}

/** @type {(old: Element, model: Element) => void} */
function patch(old, model) {
  for (const name of old.getAttributeNames()) if (!model.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of model.attributes) old.setAttribute(name, value);
  update(old, [...model.childNodes]);
}

/**
 * Fills a table's body. Each cell takes the class of its heading, and a row of one cell spans them all.
 * @type {(id: string, rows: Content[][], whenEmpty: string) => void}
 */
export function fill(id, rows, whenEmpty) {
  const headings = [...document.querySelectorAll(`${id} th`)];
  const across = (/** @type {string} */ className, /** @type {Content} */ content) =>
    element("tr", "", Object.assign(element("td", className, content), { colSpan: headings.length }));
  const row = (/** @type {Content[]} */ cells) =>
    cells.length === 1
      ? across("across", cells[0])
      : element("tr", "", ...cells.map((cell, column) => element("td", headings[column].className, cell)));
  update(find(`${id} tbody`), rows.length ? rows.map(row) : [across("empty", whenEmpty)]);
}

/**
 * A button that opens the dialog which actions.js knows as `question`, about a rule or a pattern.
 * @type {(label: string, question: string, subject?: string) => HTMLButtonElement}
 */
export function button(label, question, subject = "") {
  const made = /** @type {HTMLButtonElement} */ (element("button", "", label));
  Object.assign(made.dataset, { question, subject });
  return made;
}

/** @param {string} text */
export const sentence = (text) => `${text.charAt(0).toUpperCase()}${text.slice(1)}.`;

const NONE = "–";
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @type {(value: number | null) => string} */
export const amount = (value) =>
  value === null ? NONE : compact.format(Math.abs(value) < 10 ? Math.round(value * 100) / 100 : Math.round(value));

/**
 * Rounded down, so that 100% means no misses.
 * @type {(share: number | null) => string}
 */
export const percent = (share) => (share === null ? NONE : `${Math.floor(share * 1000 + 1e-6) / 10}%`);

/** @type {(ms: number | null) => string} */
export const millis = (ms) => (ms === null ? NONE : ms < 1000 ? `${ms} ms` : `${(ms / 1000).toFixed(2)} s`);

/** @param {number} seconds */
export function age(seconds) {
  if (seconds < 60) return `${seconds} s`;
  if (seconds < 2 * 3600) return `${Math.floor(seconds / 60)} min`;
  return seconds < 2 * 86_400 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86_400)} d`;
}

/** @param {number} bytes */
export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/**
 * The sidecar puts settings in backticks.
 * @type {(text: string) => Content[]}
 */
export const withCode = (text) =>
  text.split("`").map((part, position) => (position % 2 ? element("code", "", part) : part));
