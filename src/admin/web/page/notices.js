// The notices at the top.

import { describeWave } from "./redis.js";
import { age, element, find, meter, update, withCode } from "./text.js";

/**
 * @import {Diagnosis, Rule, State, WarmUp} from "./api.js"
 * @import {Wave} from "./redis.js"
 * @import {Content} from "./text.js"
 */

const MAX_TROUBLES = 4;
const WARM_UP_SHOWN_SECONDS = 600;

/**
 * The gravest first.
 * @type {Record<Diagnosis, [tone: string, name: string]>}
 */
export const DIAGNOSES = {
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
const notice = (tone, title, ...content) =>
  element("p", `notice ${tone}`, element("strong", "", title), " ", ...content);

/** @param {Rule} rule */
function trouble({ name, diagnosis, evidence, remedy }) {
  const [tone, title] = DIAGNOSES[diagnosis];
  const why = evidence ? `: ${evidence}. ` : ". ";
  return notice(tone, title, "Under the rule ", element("code", "", name), why, ...withCode(remedy ?? ""));
}

/** @param {State} state */
function outage({ breaker }) {
  const effect =
    breaker === "open" ? 'Rules with `on_outage = "miss"` are giving rationed misses.' : "Commands wait or get errors.";
  return notice("red", "Redis is down", "A primary does not answer. ", ...withCode(effect));
}

/** @param {Rule[]} rules */
function degradation(rules) {
  const names = (/** @type {Rule[]} */ some) => some.map((rule) => rule.name).join(", ");
  const failing = rules.filter((rule) => !rule.has_fallback);
  const errors = failing.length ? ` For want of a fallback, they get errors: ${names(failing)}.` : "";
  return notice("violet", "Degraded", `Misses are kept from the database: ${names(rules)}.${errors}`);
}

/** @param {State} state */
function noRules({ listen }) {
  const quoted = listen && /[^\w:./-]/.test(listen) ? `'${listen.replaceAll("'", "'\\''")}'` : listen;
  const command = element("code", "", `snowshed advise --listen ${quoted ?? "ADDRESS"}`);
  const login = withCode(" on this sidecar's host. If it has a password or TLS, add its own `--config` or flags.");
  return notice("orange", "Nothing is protected", "The charts show all reads. For rules, run ", command, ...login);
}

/** @param {WarmUp} warmUp */
function warming({ is_automatic, pages, requested, failed, problem, seconds_since_end: ended }) {
  const name = is_automatic ? "Automatic warm-up" : "Warm-up";
  const failures = failed ? ` ${failed} failed; the first: ${problem}.` : "";
  const progress = `${requested} of ${pages} pages requested.${failures}`;
  if (ended === null) return notice("blue", `${name} under way`, progress, meter("blue", requested, pages, name));
  const when = ` That was ${age(ended)} ago.`;
  if (problem && !requested) return notice("red", `${name} failed`, `${problem}.`, when);
  if (requested < pages) return notice("orange", `${name} cut short`, progress, " Redis lost its keys again.", when);
  return notice(failed ? "orange" : "green", `${name} finished`, progress, when);
}

/** @type {(state: State, wave: Wave | undefined) => void} */
export function showNotices(state, wave) {
  const { rules, stage, is_redis_up, warm_up } = state;
  const gravity = (/** @type {Rule} */ rule) => Object.keys(DIAGNOSES).indexOf(rule.diagnosis);
  const troubled = rules.filter((rule) => rule.diagnosis !== "healthy").sort((a, b) => gravity(a) - gravity(b));
  const degraded = rules.filter((rule) => rule.degraded);
  const cap = rules[0]?.automatic_cap ?? null;
  const warnings = [
    !is_redis_up && outage(state),
    stage === "draining" && notice("orange", "Shutting down", "This sidecar is draining its clients."),
    ...troubled.slice(0, MAX_TROUBLES).map(trouble),
    cap !== null && notice("orange", "Fills are capped", `The database has slowed, so only ${cap} may run at once.`),
    degraded.length > 0 && degradation(degraded),
    wave !== undefined && notice("orange", ...describeWave(wave)),
    rules.length === 0 && noRules(state),
  ].filter((made) => made !== false);
  const calm = notice("green", "Healthy", "Redis answers, and no rule is in trouble.");
  const news = warm_up && (warm_up.seconds_since_end ?? 0) < WARM_UP_SHOWN_SECONDS ? [warming(warm_up)] : [];
  update(find("#notices"), [...(warnings.length ? warnings : [calm]), ...news]);
  document.title = warnings.length ? `${warnings[0].firstChild?.textContent} · snowshed` : "snowshed";
}

/** @param {State | undefined} last */
export function showSilence(last) {
  const since = last ? ` The figures are from ${new Date(last.now * 1000).toLocaleTimeString()}.` : "";
  update(find("#notices"), [notice("red", "No answer", `The sidecar cannot be reached. Still trying.${since}`)]);
  document.title = "No answer · snowshed";
}
