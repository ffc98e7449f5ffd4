// The notices at the top, and the tables.

import { age, amount, element, find, millis, percent, pill, update, withCode } from "./text.js";

/**
 * @import {Diagnosis, Key, Rule, State} from "./api.js"
 * @import {Content} from "./text.js"
 */

const MAX_NOTICES = 4;

/**
 * The gravest first.
 * @type {Record<Diagnosis, [tone: string, name: string]>}
 */
const DIAGNOSES = {
  redis_full: ["red", "Redis is full"],
  flush: ["red", "Flushed"],
  restart: ["red", "Restarted"],
  avalanche: ["red", "Avalanche"],
  penetration: ["red", "Penetration"],
  breakdown: ["orange", "Breakdown"],
  overwrites: ["orange", "Overwrites"],
  low_hit_rate: ["orange", "Low hit rate"],
  healthy: ["green", "Healthy"],
};

/** @type {(tone: string, title: string, ...content: Content[]) => HTMLElement} */
export const notice = (tone, title, ...content) =>
  element("p", `notice ${tone}`, element("strong", "", title), " ", ...content);

/** @param {Rule} rule */
function trouble({ name, diagnosis, evidence, remedy }) {
  const [tone, title] = DIAGNOSES[diagnosis];
  const why = evidence ? `: ${evidence}. ` : ". ";
  return notice(tone, title, "Under the rule ", element("code", "", name), why, ...withCode(remedy ?? ""));
}

/** @param {State} state */
export function showNotices({ rules, stage, is_redis_up, breaker }) {
  const gravity = (/** @type {Rule} */ rule) => Object.keys(DIAGNOSES).indexOf(rule.diagnosis);
  const troubled = rules.filter((rule) => rule.diagnosis !== "healthy").sort((a, b) => gravity(a) - gravity(b));
  const degraded = rules.filter((rule) => rule.degraded).map((rule) => rule.name);
  const outage =
    breaker === "open" ? 'Rules with `on_outage = "miss"` are giving rationed misses.' : "Commands get errors.";
  const notices = [
    !is_redis_up && notice("red", "Redis is down", ...withCode(outage)),
    stage === "draining" && notice("orange", "Shutting down", "This sidecar is draining its clients."),
    ...troubled.slice(0, MAX_NOTICES).map(trouble),
    degraded.length > 0 && notice("violet", "Degraded", `Misses are kept from the database: ${degraded.join(", ")}.`),
    rules.length === 0 && notice("orange", "Nothing is protected", ...withCode("`snowshed advise` suggests rules.")),
  ].filter((made) => made !== false);
  const calm = notice("green", "Healthy", "No avalanche, breakdown or penetration is under way.");
  update(find("#notices"), notices.length ? notices : [calm]);
  document.title = troubled.length ? `${DIAGNOSES[troubled[0].diagnosis][1]} · snowshed` : "snowshed";
}

/**
 * Each cell takes the class of its heading.
 * @type {(id: string, rows: Content[][], whenEmpty: string) => void}
 */
function fill(id, rows, whenEmpty) {
  const headings = [...document.querySelectorAll(`${id} th`)];
  const row = (/** @type {Content[]} */ cells) =>
    element("tr", "", ...cells.map((cell, column) => element("td", headings[column].className, cell)));
  const empty = element("td", "empty", whenEmpty);
  empty.setAttribute("colspan", String(headings.length));
  update(find(`${id} tbody`), rows.length ? rows.map(row) : [element("tr", "", empty)]);
}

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
function degradeButton({ name, degraded_by_order: isDegraded }, isUnlocked) {
  const button = element("button", "", isDegraded ? "Restore…" : "Degrade…");
  Object.assign(button.dataset, { rule: name, to: isDegraded ? "off" : "on" });
  button.toggleAttribute("disabled", !isUnlocked);
  return element("div", "number", button);
}

/** @param {State} state */
export function showTables({ rules, hot_keys, slow_fills, is_unlocked }) {
  const unfolded = [...document.querySelectorAll("#rules [open] summary")].map((name) => name.textContent);
  const ruleRow = (/** @type {Rule} */ rule) => [
    ruleName(rule, unfolded),
    rule.degraded ? pill("violet", "Degraded") : pill(...DIAGNOSES[rule.diagnosis]),
    amount(rule.reads_per_second),
    percent(rule.hit_rate),
    ...[rule.misses, rule.origin_calls_saved, rule.reads_held, rule.stale_served].map(amount),
    millis(rule.mean_fill_ms),
    degradeButton(rule, is_unlocked),
  ];
  fill("#rules", rules.map(ruleRow), "No rules are set.");
  const hot = hot_keys.map((key) => [...aboutKey(key), percent(key.hit_rate), amount(key.reads_per_second)]);
  fill("#hot-keys", hot, "No reads in the last minute.");
  const slow = slow_fills.map((key) => [...aboutKey(key), `${age(key.seconds_ago)} ago`, millis(key.fill_ms)]);
  fill("#slow-fills", slow, "No fills in the last 10 minutes.");
}
