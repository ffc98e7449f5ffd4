// The notices at the top. There is one for each kind of trouble, however many rules or sidecars have it.

import { hasFailedToReload } from "./fleet.js";
import { when } from "./redis.js";
import { DIAGNOSES, describe } from "./states.js";
import { age, amount, button, element, find, meter, millis, update, withCode } from "./text.js";

/**
 * @import {Diagnosis, Fleet, Member, Protection, Rule, State, Survey, WarmUp, Wave} from "./api.js"
 * @import {Content} from "./text.js"
 */

const MAX_NAMED = 3;
const WARM_UP_SHOWN_SECONDS = 600;

/** @type {(tone: string, title: string, ...content: Content[]) => HTMLElement} */
const notice = (tone, title, ...content) =>
  element("p", `notice ${tone}`, element("strong", "", title), " ", ...content);

/**
 * The first few names, of `count` in all.
 * @type {(things: {name: string}[], count?: number) => HTMLElement}
 */
function names(things, count = things.length) {
  const listed = things.slice(0, MAX_NAMED).map(({ name }) => element("code", "", name));
  const rest = count > listed.length ? [`${listed.length ? " and " : ""}${count - listed.length} more`] : [];
  return element("span", "", ...listed.flatMap((name, position) => (position ? [", ", name] : [name])), ...rest);
}

/** @type {(diagnosis: Diagnosis, rules: Rule[]) => HTMLElement} */
function trouble(diagnosis, rules) {
  const [{ name, evidence, remedy }] = rules;
  const whose = rules.length > 1 ? `. For ${name}, ` : ": ";
  const why = evidence ? `${whose}${evidence}. ` : ". ";
  return notice(...DIAGNOSES[diagnosis], "Under ", names(rules), why, ...withCode(remedy ?? ""));
}

/** @param {State} state */
function troubles({ rules, is_redis_up, loss }) {
  // An outage and a degraded rule have notices of their own, which say why reads are turned away.
  const isExplained = (/** @type {Rule} */ rule) =>
    rule.diagnosis === "turning_away" && (rule.degraded || !is_redis_up);
  const kinds = /** @type {Diagnosis[]} */ (Object.keys(DIAGNOSES)).filter((kind) => kind !== "healthy");
  return kinds.flatMap((kind) => {
    const affected = rules.filter((rule) => rule.diagnosis === kind && !isExplained(rule));
    if (affected.length) return [trouble(kind, affected)];
    if (loss?.[0] !== kind) return [];
    return [notice("orange", DIAGNOSES[kind][1], `That was noticed ${age(loss[1])} ago. Few reads are missing now.`)];
  });
}

/** @param {State} state */
function outage({ breaker }) {
  const effect =
    breaker === "open"
      ? 'Rules with `on_outage = "miss"` are giving rationed misses.'
      : "Clients wait or are disconnected.";
  return notice("red", "Redis is down", "A primary does not answer. ", ...withCode(effect));
}

/** @type {(rules: Rule[], why: string) => HTMLElement | false} */
function degradation(rules, why) {
  const failing = rules.filter((rule) => !rule.has_fallback);
  const errors = failing.length ? [" For want of a fallback, they get errors under ", names(failing), "."] : [];
  const what = ["Misses of ", names(rules), " are kept from the database, ", ...withCode(why), "."];
  return rules.length > 0 && notice("violet", "Degraded", ...what, ...errors);
}

/** @type {(state: State, protection: Protection, tone: string, title: string, text: string) => HTMLElement | false} */
function switches({ rules, is_unlocked }, protection, tone, title, text) {
  const affected = rules.filter((rule) => rule.protection === protection);
  const undo = is_unlocked && protection !== "observing" ? [button("Follow the settings…", "reset")] : [];
  return affected.length > 0 && notice(tone, title, names(affected), `: ${text}`, ...undo);
}

/** @param {State} state */
function noRules({ listen }) {
  const quoted = listen && /[^\w:./-]/.test(listen) ? `'${listen.replaceAll("'", "'\\''")}'` : listen;
  const command = element("code", "", `snowshed advise --listen ${quoted ?? "ADDRESS"}`);
  const login = withCode(" on this sidecar's host. If it has a password or TLS, add its own `--config` or flags.");
  return notice("orange", "Nothing is protected", "The charts show all reads. For rules, run ", command, ...login);
}

/** @param {Wave} wave */
function waveAhead({ in_seconds, keys, is_protected, pattern }) {
  const title = `Avalanche risk ${when(Math.floor(in_seconds / 60))}`;
  const cure = is_protected ? button("Spread them…", "expire", pattern) : " Under a rule, they could be spread.";
  return notice(
    "orange",
    title,
    `About ${amount(keys)} keys like `,
    element("code", "", pattern),
    " expire together.",
    cure,
  );
}

/** @param {WarmUp} warmUp */
function warming({ is_automatic, was_stopped, pages, requested, failed, problem, seconds_since_end: ended }) {
  const name = is_automatic ? "Automatic warm-up" : "Warm-up";
  const failures = failed ? ` ${failed} failed; the first: ${problem}.` : "";
  const progress = `${requested} of ${pages} pages requested.${failures}`;
  const controls = [button("Stop…", "stop-warming"), meter("blue", requested, pages, name)];
  if (ended === null) return notice("blue", `${name} under way`, progress, ...controls);
  const ago = ` That was ${age(ended)} ago.`;
  if (was_stopped) return notice("blue", `${name} stopped`, progress, ago);
  if (problem && failed === requested) return notice("red", `${name} failed`, failed ? progress : `${problem}.`, ago);
  if (requested < pages) return notice("orange", `${name} cut short`, progress, " Redis lost its keys again.", ago);
  return notice(failed ? "orange" : "green", `${name} finished`, progress, ago);
}

/** @type {(state: State, fleet: Fleet) => (HTMLElement | false)[]} */
function fleetWarnings({ name }, { members, in_trouble, failed_reloads, gone }) {
  const troubled = members.filter(({ state, diagnosis }) => state === "running" && diagnosis !== "healthy");
  const others = troubled.filter((member) => member.name !== name);
  const [missing, refusing] = [members.filter(({ state }) => state === "gone"), members.filter(hasFailedToReload)];
  const elsewhere = (/** @type {Member} */ first) => {
    const [tone, what] = describe(first.diagnosis);
    const named = names(others, in_trouble - (troubled.length - others.length));
    const rule = first.troubled_rule ? ` under ${first.troubled_rule}` : "";
    return notice(
      tone,
      "Trouble elsewhere",
      "On ",
      named,
      `. ${others.length > 1 ? "The first: " : ""}${what}${rule}.`,
    );
  };
  const why = refusing.length ? `: ${refusing[0].reload}` : ".";
  return [
    others.length > 0 && elsewhere(others[0]),
    gone > 0 && notice("orange", "Gone", names(missing, gone), " stopped reporting without having shut down."),
    failed_reloads > 0 && notice("orange", "Reload failed", "On ", names(refusing, failed_reloads), why),
  ];
}

/** @param {Fleet} fleet */
function otherRules({ members, with_other_rules: count, running }) {
  const differing = members.filter((member) => member.has_other_rules);
  const rest = ` differ from those of the other ${running - count}.`;
  return count > 0 && notice("blue", "Other rules", "The rules of ", names(differing, count), rest);
}

/** @type {(state: State, fleet: Fleet | undefined) => HTMLElement} */
function calm({ is_unlocked }, fleet) {
  const scope = fleet && !fleet.problem && fleet.running > 1 ? `any of ${fleet.running} sidecars` : "this sidecar";
  const unknown = is_unlocked ? "" : " The others need the token.";
  return notice("green", "Healthy", `Redis answers, and no rule is in trouble on ${scope}.${unknown}`);
}

/** @type {(state: State, survey: Survey | undefined, fleet: Fleet | undefined) => void} */
export function showNotices(state, survey, fleet) {
  const { rules, stage, is_redis_up, warm_up, slow_fill_ms } = state;
  const degraded = rules.filter((rule) => rule.degraded);
  const [ordered, slow] = [1, 0].map((is) => degraded.filter((rule) => rule.degraded_by_order === is));
  const capped = rules.filter((rule) => rule.automatic_cap !== null);
  const isShown = (/** @type {HTMLElement | boolean} */ made) => made instanceof HTMLElement;
  const warnings = [
    !is_redis_up && outage(state),
    stage === "draining" && notice("orange", "Shutting down", "This sidecar is draining its clients."),
    switches(state, "switched_off", "violet", "Switched off", "nothing is protected on any sidecar, by order."),
    ...troubles(state),
    ...(fleet ? fleetWarnings(state, fleet) : []),
    !fleet && state.has_failed_to_reload && notice("orange", "Reload failed", "The log says why."),
    capped.length > 0 && notice("orange", "Fills are capped", "The database has slowed under ", names(capped), "."),
    degradation(ordered, "by order"),
    degradation(slow, `because most fills take longer than the \`slow_fill\` of ${millis(slow_fill_ms)}`),
    survey?.wave ? waveAhead(survey.wave) : false,
    rules.length === 0 && noRules(state),
  ].filter(isShown);
  const news = [
    switches(state, "observing", "blue", "Observing", "reads and fills are counted, and nothing is changed."),
    switches(state, "switched_on", "blue", "Switched on", "protected by order, whatever the settings say."),
    fleet !== undefined && otherRules(fleet),
    warm_up !== null && (warm_up.seconds_since_end ?? 0) < WARM_UP_SHOWN_SECONDS && warming(warm_up),
  ].filter(isShown);
  update(find("#notices"), [...(warnings.length ? warnings : [calm(state, fleet)]), ...news]);
  document.title = warnings.length ? `${warnings[0].firstChild?.textContent} · snowshed` : "snowshed";
}

/** @param {State | undefined} last */
export function showSilence(last) {
  const since = last ? ` The figures are from ${new Date(last.now * 1000).toLocaleTimeString()}.` : "";
  update(find("#notices"), [notice("red", "No answer", `The sidecar cannot be reached. Still trying.${since}`)]);
  document.title = "No answer · snowshed";
}
