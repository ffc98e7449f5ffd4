// The expiry forecast, and Redis's memory and state.

import { draw } from "./chart.js";
import { amount, element, find, pill, size, term, update } from "./text.js";

/** @import {Memory, State, Survey} from "./api.js" */

const LEAST_WAVE = 100;
const WAVE_OVER_NEIGHBOURS = 4;

/**
 * Whether the minute towers over those around it. Keys with short TTLs always crowd the first one.
 * @type {(totals: number[], minute: number) => boolean}
 */
function isWave(totals, minute) {
  const around = [-3, -2, 2, 3].map((offset) => totals[minute + offset] ?? 0);
  return minute > 0 && totals[minute] >= Math.max(LEAST_WAVE, WAVE_OVER_NEIGHBOURS * Math.max(...around));
}

/** @param {Survey} survey */
export function showForecast(survey) {
  const totals = survey.protected.map((count, minute) => count + survey.unprotected[minute]);
  const total = (/** @type {number[]} */ counts) => amount(Math.round(counts.reduce((a, b) => a + b, 0)));
  const waves = totals.flatMap((_, minute) => (isWave(totals, minute) ? [minute] : []));
  const wave = waves.sort((a, b) => totals[b] - totals[a]).at(0);
  const peak = wave ?? totals.indexOf(Math.max(...totals));
  const when = peak === 0 ? "within a minute" : `in ${peak} min`;
  update(find("#forecast .figures"), [
    term("protected keys", total(survey.protected), "keyed blue"),
    term("unprotected keys", total(survey.unprotected), "keyed orange"),
    ...(totals[peak] ? [term(`peak, ${when}`, total([totals[peak]]))] : []),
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

  const note = find("#forecast-note");
  if (survey.problem) return note.replaceChildren(pill("red", "Redis could not be asked"), ` ${survey.problem}`);
  const method =
    survey.sampled < survey.keys
      ? `Estimated from ${amount(survey.sampled)} of ${amount(survey.keys)} keys.`
      : "Every key was counted.";
  const cure =
    survey.unprotected[peak] > survey.protected[peak]
      ? "A rule would spread such TTLs."
      : "A soft expiry would spread them now, and more jitter next time.";
  note.replaceChildren(...(wave ? [pill("orange", `Avalanche risk ${when}`), ` ${cure} `] : []), method);
}

/** @type {(node: Memory, isAlone: boolean) => HTMLElement} */
function memory(node, isAlone) {
  const { address, used_memory: used, maxmemory: limit, maxmemory_policy: policy, evicted_keys: evicted } = node;
  const share = used && limit ? Math.min(1, used / limit) : 0;
  const level = element("div", "");
  level.style.width = `${share * 100}%`;
  return element(
    "div",
    "",
    element("strong", "", used === null ? "Unknown memory" : size(used)),
    limit ? ` of ${size(limit)}` : ", with no limit",
    element("div", `meter ${share > 0.9 && policy === "noeviction" ? "red" : "blue"}`, level),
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
