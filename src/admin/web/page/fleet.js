// The fleet's sidecars, and what was counted while each rule was off and on.

import { describe } from "./states.js";
import { age, amount, element, fill, find, millis, percent, pill, term, update } from "./text.js";
import { hitRate, reads } from "./traffic.js";

/**
 * @import {Comparison, Fleet, Member, Period, State} from "./api.js"
 * @import {Content} from "./text.js"
 */

/** @param {Member} member */
export const hasFailedToReload = ({ state, reload }) => state === "running" && reload !== "ok" && reload !== "none";

/** @type {(member: Member, ownName: string | null) => Content[]} */
function memberRow(member, ownName) {
  const pills = [
    member.state === "gone" ? pill("red", "Gone") : pill(...describe(member.diagnosis)),
    hasFailedToReload(member) && pill("orange", "Reload failed"),
    member.has_other_rules > 0 && pill("blue", "Other rules"),
  ];
  return [
    element("span", "", member.name, element("small", "", member.name === ownName ? " this one" : "")),
    element("div", "pills", ...pills.filter((made) => made !== false)),
    member.version,
    element("code", "", member.config),
    age(member.uptime_seconds),
    amount(member.clients),
    amount(reads(member)),
    percent(hitRate(member)),
  ];
}

/** @type {(state: State, fleet: Fleet | undefined) => void} */
export function showFleet({ name, rules }, fleet) {
  find("#fleet").hidden = rules.length === 0 && !fleet?.members.length;
  if (!fleet) return fill("#fleet", [], "Waiting for Redis.");
  const { running, gone, totals, members, problem } = fleet;
  update(find("#fleet .figures"), [
    term(running === 1 ? "sidecar" : "sidecars", amount(running)),
    term("reads", amount(reads(totals))),
    term("hit rate", percent(hitRate(totals))),
    term("misses", amount(totals.misses)),
    term("reads held", amount(totals.reads_held)),
    term("turned away", amount(totals.reads_failed + totals.fallbacks_served)),
  ]);
  const rows = members.map((member) => memberRow(member, name));
  fill("#fleet", rows, "No sidecar has a rule.");
  const unlisted = running + gone - members.length;
  update(find("#fleet-note"), [
    ...(problem
      ? [pill("orange", "Incomplete"), element("span", "", ` Records are not being shared: ${problem}. `)]
      : []),
    element("span", "", unlisted > 0 ? `SNOWSHED FLEET lists the other ${unlisted}.` : ""),
  ]);
}

/** @param {Comparison} comparison */
function estimate({ estimated_queries_saved: saved, estimated_queries_avoidable: avoidable, while_on }) {
  if (saved !== null) {
    const effect = saved < 0 ? `${amount(-saved)} queries added` : `${amount(saved)} queries saved`;
    return `Estimate: ${effect} while on, if the traffic was alike.`;
  }
  if (while_on.reads > 0 || avoidable === null) return "No estimate until it has had 100 reads both off and on.";
  const effect = avoidable < 0 ? `added up to ${amount(-avoidable)}` : `saved ${amount(avoidable)}`;
  return `Estimate: it would have ${effect} queries, not counting duplicates between sidecars.`;
}

/** @type {(label: string, period: Period) => Content[]} */
const periodRow = (label, period) => [
  label,
  age(period.seconds),
  amount(period.reads),
  period.misses_per_1000_reads?.toFixed(1) ?? "–",
  amount(period.peak_fills),
  millis(period.miss_to_value_ms),
  amount(period.duplicate_fills),
  amount(period.turned_away),
];

/** @type {(state: State, fleet: Fleet | undefined) => void} */
export function showComparison({ rules }, fleet) {
  find("#comparison").hidden = rules.length === 0;
  find("#comparison-scope").textContent =
    fleet && fleet.running > 1 ? `on ${fleet.running} sidecars, whose peaks are added up` : "on this sidecar";
  const rows = (fleet?.comparisons ?? rules).flatMap((it) => [
    [element("span", "", element("strong", "", it.name), " ", element("span", "quiet", estimate(it)))],
    ...(it.while_off.reads > 0 ? [periodRow("Off", it.while_off)] : []),
    ...(it.while_on.reads > 0 ? [periodRow("On", it.while_on)] : []),
  ]);
  fill("#comparison", rows, "No rules are set.");
}
