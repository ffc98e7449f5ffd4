// The expiry forecast, and Redis's memory and state.

import { draw } from "./chart.js";
import { amount, element, find, meter, pill, size, term, update } from "./text.js";

/**
 * @import {Memory, State, Survey} from "./api.js"
 *
 * @typedef {object} Wave
 * @property {number} minute
 * @property {number} keys
 * @property {boolean} isProtected
 * @property {number} endsBy On the clock of `Date.now()`.
 */

const LEAST_WAVE = 100;
const WAVE_OVER_NEIGHBOURS = 4;

/** @param {Survey} survey */
const totalsOf = (survey) => survey.protected.map((count, minute) => count + survey.unprotected[minute]);

/** @param {number} minute */
const when = (minute) => (minute === 0 ? "within a minute" : `in ${minute} min`);

/**
 * The highest of the minutes that tower over those around them.
 * @type {(survey: Survey, earlier: Wave | undefined) => Wave | undefined}
 */
export function findWave(survey, earlier) {
  const [totals, now] = [totalsOf(survey), Date.now()];
  const isExpected = earlier !== undefined && earlier.minute <= 1 && now < earlier.endsBy;
  // Short TTLs always crowd the first minute, but then at least a sixth of it is in its first 10 s.
  const isRising = survey.imminent * 6 * WAVE_OVER_NEIGHBOURS < totals[0];
  const waves = [...totals.keys()].filter((minute) => {
    const around = [-3, -2, 2, 3].map((offset) => totals[minute + offset] ?? 0);
    const towers = totals[minute] >= Math.max(LEAST_WAVE, WAVE_OVER_NEIGHBOURS * Math.max(...around));
    return towers && (minute > 0 || isExpected || isRising);
  });
  const minute = waves.sort((a, b) => totals[b] - totals[a]).at(0);
  if (minute === undefined) return undefined;
  const endsBy = minute === 0 && isExpected ? earlier.endsBy : now + (minute + 1) * 60_000;
  return { minute, keys: totals[minute], isProtected: survey.protected[minute] >= survey.unprotected[minute], endsBy };
}

/** @type {(wave: Wave) => [title: string, text: string]} */
export function describeWave({ minute, keys, isProtected }) {
  const cure = isProtected ? "A soft expiry would spread them." : "Under a rule, a soft expiry could spread them.";
  return [`Avalanche risk ${when(minute)}`, `About ${amount(keys)} keys expire together. ${cure}`];
}

/** @type {(survey: Survey, wave: Wave | undefined) => void} */
export function showForecast(survey, wave) {
  const totals = totalsOf(survey);
  const total = (/** @type {number[]} */ counts) => amount(Math.round(counts.reduce((a, b) => a + b, 0)));
  const peak = wave?.minute ?? totals.indexOf(Math.max(...totals));
  update(find("#forecast .figures"), [
    term("protected keys", total(survey.protected), "keyed blue"),
    term("unprotected keys", total(survey.unprotected), "keyed orange"),
    ...(totals[peak] ? [term(`peak, ${when(peak)}`, total([totals[peak]]))] : []),
  ]);
  draw(find("#forecast .plot"), {
    kind: "bars",
    title: "Keys that expire in each of the next 60 minutes",
    series: [
      { tone: "blue", values: survey.protected },
      { tone: "orange", values: survey.unprotected },
    ],
    ticks: ["now", "15 min", "30 min", "45 min", "1 h"],
    format: amount,
    readout: (minute) => `in ${minute}–${minute + 1} min  ·  ${total([totals[minute]])} keys`,
  });

  const method =
    survey.sampled < survey.keys
      ? `Estimated from ${amount(survey.sampled)} of ${amount(survey.keys)} keys.`
      : "Every key was counted.";
  const problem = [pill("red", "Incomplete"), ` Redis could not be surveyed: ${survey.problem}`];
  find("#forecast-note").replaceChildren(...(survey.problem ? problem : [method]));
}

export function hideForecast() {
  for (const part of [".figures", ".plot"]) find(`#forecast ${part}`).replaceChildren();
  find("#forecast-note").textContent = "Waiting for Redis.";
}

/** @type {(node: Memory, isAlone: boolean) => HTMLElement} */
function memory(node, isAlone) {
  const { address, used_memory: used, maxmemory: limit, maxmemory_policy: policy, evicted_keys: evicted } = node;
  const share = used && limit ? Math.min(1, used / limit) : 0;
  return element(
    "div",
    "",
    element("strong", "", used === null ? "Unknown memory" : size(used)),
    limit ? ` of ${size(limit)}` : ", with no limit",
    meter(share > 0.9 && policy === "noeviction" ? "red" : "blue", share, 1, "Memory in use"),
    element("small", "", [!isAlone && address, policy, `${amount(evicted)} evicted`].filter(Boolean).join(" · ")),
  );
}

/** @type {(state: State, survey: Survey | undefined) => void} */
export function showRedis(state, survey) {
  update(find("#memory"), survey?.nodes.map((node, _, all) => memory(node, all.length === 1)) ?? []);
  const breaker = {
    off: element("span", "quiet", "off: no rule sets on_outage"),
    closed: pill("green", "Closed"),
    open: pill("red", "Open"),
  };
  update(find("#facts"), [
    term("State", state.is_redis_up ? pill("green", "Up") : pill("red", "Down")),
    term("Breaker", breaker[state.breaker]),
    term("Keys", amount(survey?.nodes.length ? survey.keys : null)),
    term("Clients", amount(state.clients)),
    term("Connections to Redis", amount(state.upstream_connections)),
  ]);
}
