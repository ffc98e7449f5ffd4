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

/**
 * Replaces only what has changed, so that focus and selected text survive a refresh.
 * @type {(parent: Element, children: Element[]) => void}
 */
export function update(parent, children) {
  for (const extra of [...parent.children].slice(children.length)) extra.remove();
  children.forEach((child, position) => {
    const old = parent.children[position];
    if (!old) parent.append(child);
    else if (old.tagName === "TR") update(old, [...child.children]);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
}

const NONE = "–";
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @type {(value: number | null) => string} */
export const amount = (value) =>
  value === null ? NONE : compact.format(value < 10 ? Math.round(value * 100) / 100 : Math.round(value));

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
