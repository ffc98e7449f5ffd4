// Line and bar charts in SVG, with a readout under the pointer.

/**
 * @typedef {{tone: string, values: (number | null)[]}} Series One value for each step; null is a gap.
 *
 * @typedef {object} Chart
 * @property {"lines" | "bars"} kind Bars are stacked.
 * @property {string} title
 * @property {Series[]} series
 * @property {string[]} ticks Spread evenly along the bottom.
 * @property {(value: number) => string} format
 * @property {(step: number) => string} readout
 * @property {number} [top]
 *
 * @typedef {{left: number, width: number, x: (step: number) => number, y: (value: number) => number}} Scale
 */

const MARGIN = { left: 38, top: 16, bottom: 20 };

/** @type {(tag: string, attributes: Record<string, string | number>, text?: string) => SVGElement} */
function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
  made.textContent = text;
  return made;
}

/**
 * A round top whose half is round too.
 * @param {number} highest
 */
function roundUp(highest) {
  const power = 10 ** Math.floor(Math.log10(Math.max(highest, 2)));
  const multiples = [...(power > 1 ? [1.2, 1.6] : []), 2, 3, 4, 6, 8];
  return power * (multiples.find((multiple) => multiple * power >= highest) ?? 10);
}

/** @type {(series: Series[], step: number) => number} */
const stacked = (series, step) => series.reduce((sum, { values }) => sum + (values[step] ?? 0), 0);

/** @type {(series: Series, scale: Scale) => SVGElement[]} */
function line({ tone, values }, { x, y }) {
  let [stroke, fill] = ["", ""];
  values.forEach((value, step) => {
    if (value === null) return;
    const [isFirst, isLast] = [step - 1, step + 1].map((other) => (values[other] ?? null) === null);
    const point = `${x(step)} ${y(value)}`;
    stroke += `${isFirst ? `M${point}` : ""}L${point}`;
    fill += `${isFirst ? `M${x(step)} ${y(0)}` : ""}L${point}${isLast ? `V${y(0)}Z` : ""}`;
  });
  return [shape("path", { class: `area ${tone}`, d: fill }), shape("path", { class: `line ${tone}`, d: stroke })];
}

/** @type {(series: Series, below: Series[], scale: Scale) => SVGElement[]} */
function bars({ tone, values }, below, { x, y }) {
  const width = (x(1) - x(0)) * 0.76;
  return values.flatMap((value, step) => {
    if (!value) return [];
    const height = Math.max(1, y(0) - y(value));
    const place = { x: x(step) - width / 2, y: y(stacked(below, step)) - height };
    return [shape("rect", { class: `bar ${tone}`, ...place, width, height, rx: 1 })];
  });
}

/** @type {(chart: Chart, top: number, scale: Scale) => SVGElement[]} */
function axes({ ticks, format }, top, { left, width, y }) {
  const levels = [0, top / 2, top].flatMap((value) => [
    shape("path", { class: "grid", d: `M${left} ${Math.round(y(value)) + 0.5}h${width}` }),
    shape("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, format(value)),
  ]);
  const times = ticks.map((tick, position) => {
    const along = position / (ticks.length - 1);
    const anchor = along === 0 ? "start" : along === 1 ? "end" : "middle";
    return shape("text", { x: left + along * width, y: y(0) + 16, "text-anchor": anchor }, tick);
  });
  return [...levels, ...times];
}

/**
 * Where the pointer is over each plot, so that a redraw keeps its readout.
 * @type {Map<HTMLElement, number>}
 */
const pointers = new Map();

/** @type {(plot: HTMLElement, chart: Chart) => void} */
export function draw(plot, chart) {
  const { series, kind } = chart;
  const steps = series[0].values.length;
  const heights = series.flatMap(({ values }) =>
    values.map((value, step) => (kind === "bars" ? stacked(series, step) : (value ?? 0))),
  );
  const top = chart.top ?? roundUp(Math.max(...heights));
  const [left, width] = [MARGIN.left, plot.clientWidth - MARGIN.left];
  const height = plot.clientHeight - MARGIN.top - MARGIN.bottom;
  if (width <= 0) return;
  /** @type {Scale} */
  const scale = {
    left,
    width,
    x: (step) => left + ((step + 0.5) / steps) * width,
    y: (value) => MARGIN.top + height * (1 - value / top),
  };
  const marks = series.flatMap((one, position) =>
    kind === "bars" ? bars(one, series.slice(0, position), scale) : line(one, scale),
  );
  const [svg, cursor] = [shape("svg", { role: "img", "aria-label": chart.title }), shape("g", {})];
  svg.append(...axes(chart, top, scale), ...marks, cursor);
  plot.replaceChildren(svg);

  const point = () => {
    const step = Math.floor((((pointers.get(plot) ?? 0) - left) / width) * steps);
    if (step < 0 || step >= steps) return cursor.replaceChildren();
    cursor.replaceChildren(
      shape("path", { class: "cursor", d: `M${scale.x(step)} ${MARGIN.top}v${height}` }),
      shape("text", { class: "readout", x: left + width, y: 9, "text-anchor": "end" }, chart.readout(step)),
    );
  };
  plot.onpointermove = plot.onpointerdown = (event) => {
    pointers.set(plot, event.clientX - plot.getBoundingClientRect().left);
    point();
  };
  plot.onpointerleave = (event) => {
    // A finger leaves as soon as it has tapped.
    if (event.pointerType === "mouse") pointers.delete(plot);
    point();
  };
  point();
}
