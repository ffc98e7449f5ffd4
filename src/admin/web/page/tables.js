// The tables of rules, shapes, hot keys and slow fills.

import { DIAGNOSES, isOn } from "./states.js";
import { age, amount, button, element, fill, millis, percent, pill } from "./text.js";

/**
 * @import {Account, Key, Reason, Rule, Shape, State} from "./api.js"
 * @import {Content} from "./text.js"
 */

/** @type {Record<Reason, string>} */
const REASONS = {
  no_fill: "no fill came",
  pool_full: "a pool was full",
  shared_connection: "a shared connection",
  client_timeout: "a client's timeout",
  own_fill: "the caller had to fill",
  unprotected_read: "an unprotected kind of read",
  other: "cancelled, or holds were off",
};

/** @param {Key} key */
const aboutKey = ({ key, db, rule }) => [
  element("span", "", element("code", "", key), ...(db ? [element("small", "", ` db ${db}`)] : [])),
  rule ?? element("span", "quiet", "unprotected"),
];

/** @type {(rule: Rule, unfolded: string[]) => HTMLElement} */
function ruleName({ name, settings }, unfolded) {
  if (settings === null) return element("strong", "", name);
  const details = element("details", "", element("summary", "", name), element("pre", "", settings));
  details.toggleAttribute("open", unfolded.includes(name));
  return details;
}

/** @type {(rule: Rule, isUnlocked: boolean) => HTMLElement} */
function ruleButtons(rule, isUnlocked) {
  const buttons = [
    button(isOn(rule) ? "Off…" : "On…", isOn(rule) ? "off" : "on", rule.name),
    rule.degraded_by_order ? button("Restore…", "restore", rule.name) : button("Degrade…", "degrade", rule.name),
  ];
  for (const made of buttons) made.disabled = !isUnlocked;
  buttons[1].disabled ||= !isOn(rule) && !rule.degraded_by_order;
  return element("div", "buttons", ...buttons);
}

/** @type {(rule: Rule, isRedisUp: boolean) => HTMLElement} */
function rulePills(rule, isRedisUp) {
  const diagnosis = isRedisUp ? rule.diagnosis : "redis_down";
  const pills = [
    rule.protection === "observing" && pill("blue", "Observing"),
    rule.protection === "switched_off" && pill("violet", "Switched off"),
    rule.degraded
      ? pill("violet", "Degraded")
      : (isOn(rule) || diagnosis !== "healthy") && pill(...DIAGNOSES[diagnosis]),
  ];
  return element("div", "pills", ...pills.filter((made) => made !== false));
}

/**
 * While the fleet has a limit, these are the fleet's figures.
 * @param {Rule} rule
 */
function budget({ fleet_limit: limit, permits_in_use: inUse, permits_wanted: queued }) {
  const ofLimit = limit === null ? "" : ` of ${amount(limit)}`;
  return `${amount(inUse)}${ofLimit}${queued > 0 ? `, ${amount(queued)} queued` : ""}`;
}

/** @type {(label: Content, account: Account) => Content[]} */
function accountRow(label, { origin_calls_saved, held_in_vain_ms, unmerged }) {
  const reasons = Object.entries(unmerged).sort(([, a], [, b]) => b - a);
  const lines = reasons.map(([why, count]) =>
    element("div", "", `${amount(count)}: ${REASONS[/** @type {Reason} */ (why)]}`),
  );
  return [
    label,
    amount(origin_calls_saved),
    millis(held_in_vain_ms),
    lines.length ? element("div", "", ...lines) : "0",
  ];
}

/** @type {(rule: Rule, shapes: Shape[]) => Content[][]} */
const accountRows = (rule, shapes) => [
  accountRow(element("strong", "", rule.name), rule),
  ...shapes.filter((it) => it.rule === rule.name).map((it) => accountRow(element("code", "", it.shape), it)),
];

/** @param {State} state */
export function showTables({ rules, shapes, hot_keys, slow_fills, is_unlocked, is_redis_up }) {
  const unfolded = [...document.querySelectorAll("#rules [open] summary")].map((name) => name.textContent);
  const ruleRow = (/** @type {Rule} */ rule) => [
    ruleName(rule, unfolded),
    rulePills(rule, is_redis_up),
    amount(rule.reads_per_second),
    percent(rule.recent_hit_rate),
    ...[rule.misses, rule.reads_failed, rule.reads_held, rule.stale_served].map(amount),
    millis(rule.mean_fill_ms),
    budget(rule),
    ruleButtons(rule, is_unlocked),
  ];
  fill("#rules", rules.map(ruleRow), "No rules are set.");
  fill(
    "#accounts",
    rules.flatMap((rule) => accountRows(rule, shapes)),
    "No rules are set.",
  );
  const hot = hot_keys.map((key) => [...aboutKey(key), percent(key.hit_rate), amount(key.reads_per_second)]);
  fill("#hot-keys", hot, "No reads in the last minute.");
  const slow = slow_fills.map((key) => [...aboutKey(key), `${age(key.seconds_ago)} ago`, millis(key.fill_ms)]);
  fill("#slow-fills", slow, "No fills in the last 10 minutes.");
}
