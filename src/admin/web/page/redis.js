// The expiry forecast, and Redis's memory and state.

import { draw } from "./chart.js";
import { amount, element, find, meter, pill, size, term, update } from "./text.js";

/** @import {Memory, State, Survey} from "./api.js" */

/** @param {Survey} survey */
const totalsOf = (survey) => survey.protected.map((count, minute) => count + survey.unprotected[minute]);

/** @param {number} minute */
export const when = (minute) => (minute === 0 ? "within a minute" : `in ${minute} min`);

/** @param {Survey} survey */
export function showForecast(survey) {
  const totals = totalsOf(survey);
  const total = (/** @type {number[]} */ counts) => amount(Math.round(counts.reduce((a, b) => a + b, 0)));
  const peak = totals.indexOf(Math.max(...totals));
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
