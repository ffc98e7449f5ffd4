// The three charts over time.

import { draw } from "./chart.js";
import { age, amount, find, percent, term, update } from "./text.js";

/**
 * @import {Count, Point, State} from "./api.js"
 * @typedef {{name: string, tone: string, of: (point: Point) => number | null}} Line
 */

/** @param {Record<Count, number>} point */
const served = (point) => point.hits + point.stale_served + point.refusals;

/** @param {Record<Count, number>} point */
export const reads = (point) => served(point) + point.misses + point.fallbacks_served + point.reads_failed;

/** @param {Record<Count, number>} point */
export const hitRate = (point) => (reads(point) ? served(point) / reads(point) : null);

/** @type {(name: string, tone: string, count: Count) => Line} */
const rate = (name, tone, count) => ({ name, tone, of: (point) => point[count] / point.seconds });

/** @type {(points: Point[]) => Point | undefined} */
function sum(points) {
  const names = /** @type {(keyof Point)[]} */ (Object.keys(points[0] ?? {}));
  const totals = names.map((name) => [name, points.reduce((total, point) => total + point[name], 0)]);
  return points.length ? /** @type {Point} */ (Object.fromEntries(totals)) : undefined;
}

/** @param {State} state */
export function showTraffic({ now, timeline: { span, step, points, latest: lastSteps } }) {
  const byTime = new Map(points.map((point) => [point.at, point]));
  // The current step has no point until its first second is over.
  const last = Math.max(points.at(-1)?.at ?? 0, now - (now % step) - step);
  const times = Array.from({ length: span / step }, (_, position) => last - span + (position + 1) * step);
  const slots = times.map((at) => byTime.get(at));
  const [latest, whole] = [sum(lastSteps), sum(points)];
  const timeStyle = step < 60 ? "medium" : "short";
  const ticks = [`${age(span)} ago`, "now"];

  /** @type {(id: string, lines: Line[], format: typeof amount, more: HTMLElement[], top?: number) => void} */
  const show = (id, lines, format, more, top) => {
    const figures = lines.map(({ name, tone, of }) => term(name, format(latest ? of(latest) : null), `keyed ${tone}`));
    update(find(`${id} .figures`), [...figures, ...more]);
    const series = lines.map(({ tone, of }) => ({ tone, values: slots.map((point) => (point ? of(point) : null)) }));
    const readout = (/** @type {number} */ position) => {
      const time = new Date(times[position] * 1000).toLocaleTimeString([], { timeStyle });
      return [time, ...series.map(({ values }) => format(values[position]))].join("  ·  ");
    };
    draw(find(`${id} .plot`), {
      kind: "lines",
      title: find(`${id} h2`).textContent,
      series,
      ticks,
      format,
      readout,
      top,
    });
  };

  const traffic = [
    term(`over ${age(span)}`, percent(whole ? hitRate(whole) : null)),
    term("reads/s", amount(latest ? reads(latest) / latest.seconds : null)),
  ];
  show("#hit-rate", [{ name: "now", tone: "blue", of: hitRate }], percent, traffic, 1);
  const calls = [rate("misses/s", "orange", "misses"), rate("duplicate fills/s", "red", "duplicate_fills")];
  show("#origin", calls, amount, [term(`misses in ${age(span)}`, amount(whole?.misses ?? null))]);
  const shielded = [rate("held/s", "violet", "reads_held"), rate("stale/s", "blue", "stale_served")];
  if (whole?.reads_failed) shielded.push(rate("errors/s", "red", "reads_failed"));
  show("#shielded", shielded, amount, [term(`held in ${age(span)}`, amount(whole?.reads_held ?? null))]);
}
