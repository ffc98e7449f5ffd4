// What the sidecar answers, and the token that it asks for.

/**
 * @typedef {Record<"at" | "seconds" | Count, number>} Point
 * @typedef {"hits" | "misses" | "stale_served" | "refusals" | "fallbacks_served" | "reads_failed"
 *   | "reads_held" | "duplicate_fills"} Count
 * @typedef {{span: number, step: number, points: Point[], latest: Point[]}} Timeline
 * @typedef {"healthy" | "low_hit_rate" | "wasted_holds" | "overwrites" | "breakdown" | "penetration" | "avalanche"
 *   | "restart" | "flush" | "turning_away" | "writes_refused" | "redis_full" | "redis_down"} Diagnosis
 * @typedef {{key: string, db: number, rule: string | null}} Key
 * @typedef {Key & {reads_per_second: number, hit_rate: number}} HotKey
 * @typedef {"no_fill" | "pool_full" | "shared_connection" | "client_timeout" | "own_fill"
 *   | "unprotected_read" | "other"} Reason
 * @typedef {{origin_calls_saved: number, held_in_vain_ms: number, unmerged: Partial<Record<Reason, number>>}} Account
 * @typedef {{shape: string, rule: string} & Account} Shape
 * @typedef {Key & {fill_ms: number, seconds_ago: number}} SlowFill
 *
 * @typedef {Record<"seconds" | "reads" | "duplicate_fills" | "turned_away" | "peak_fills", number>
 *   & Record<"misses_per_1000_reads" | "miss_to_value_ms", number | null>} Period
 * @typedef {Record<"while_off" | "while_on", Period> & {name: string}
 *   & Record<"estimated_queries_avoidable" | "estimated_queries_saved", number | null>} Comparison
 * @typedef {"on" | "observing" | "switched_on" | "switched_off"} Protection
 *
 * @typedef {Record<Count | "degraded" | "degraded_by_order" | "has_fallback" | "reads_per_second", number>
 *   & Record<"permits_in_use" | "permits_wanted", number>
 *   & Record<"recent_hit_rate" | "mean_fill_ms" | "automatic_cap" | "fleet_limit", number | null>
 *   & Record<"settings" | "evidence" | "remedy", string | null>
 *   & Account & Comparison & {diagnosis: Diagnosis, protection: Protection}} Rule
 *
 * @typedef {Record<"pages" | "requested" | "failed", number>
 *   & Record<"is_automatic" | "was_stopped", boolean>
 *   & {problem: string | null, seconds_since_end: number | null}} WarmUp
 *
 * @typedef {object} State
 * @property {string} version
 * @property {number} now Unix seconds.
 * @property {number} uptime
 * @property {number} clients
 * @property {number} upstream_connections
 * @property {boolean} is_redis_up
 * @property {boolean} is_unlocked
 * @property {boolean} can_warm
 * @property {boolean} has_failed_to_reload
 * @property {[kind: "flush" | "restart", secondsAgo: number] | null} loss
 * @property {number | null} slow_fill_ms
 * @property {string | null} name
 * @property {"starting" | "ready" | "draining"} stage
 * @property {"off" | "closed" | "open"} breaker
 * @property {WarmUp | null} warm_up
 * @property {string | null} listen
 * @property {Timeline} timeline
 * @property {Rule[]} rules
 * @property {Shape[]} shapes
 * @property {HotKey[]} hot_keys
 * @property {SlowFill[]} slow_fills
 *
 * @typedef {Record<"used_memory" | "maxmemory" | "evicted_keys", number | null>
 *   & {address: string, maxmemory_policy: string | null}} Memory
 *
 * @typedef {object} Survey
 * @property {Memory[]} nodes
 * @property {number} keys
 * @property {number} sampled
 * @property {number[]} protected Keys that expire in each coming minute.
 * @property {number[]} unprotected
 * @property {Wave | null} wave
 * @property {string | null} problem
 *
 * @typedef {{in_seconds: number, keys: number, is_protected: boolean, pattern: string}} Wave
 *
 * @typedef {Record<Count | "seconds_ago" | "has_other_rules" | "uptime_seconds" | "clients", number>
 *   & Record<"name" | "version" | "config" | "reload" | "diagnosis", string>
 *   & {state: "running" | "gone", troubled_rule: string | null}} Member
 *
 * @typedef {Record<"running" | "in_trouble" | "failed_reloads" | "gone" | "with_other_rules", number>
 *   & {totals: Record<Count, number>, members: Member[], comparisons: Comparison[], problem: string | null}} Fleet
 */

const TOKEN = "snowshed-token";

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

/** @param {string} token */
export const setToken = (token) => sessionStorage.setItem(TOKEN, token.trim());

/** Moves the token out of the address bar, where a screenshot or a pasted link would give it away. */
export function adoptTokenFromLink() {
  const token = /^#token=([!-~]+)$/.exec(location.hash)?.[1];
  if (token) {
    setToken(token);
    history.replaceState(null, "", location.pathname);
  }
}

/**
 * @param {string} path
 * @param {RequestInit} options
 */
async function call(path, options) {
  const headers = new Headers(hasToken() ? { Authorization: `Bearer ${sessionStorage.getItem(TOKEN)}` } : {});
  const response = await fetch(`api/${path}`, { ...options, headers }).catch(() => {
    throw new Error("the sidecar did not answer, so this may not have been done");
  });
  if (!response.ok) throw new Error((await response.text()).trim());
  return response;
}

/** @type {(span: string) => Promise<State>} */
export const fetchState = async (span) =>
  (await call(`state?span=${span}`, { signal: AbortSignal.timeout(5000) })).json();

/** @type {() => Promise<Survey>} */
export const fetchSurvey = async () => (await call("redis", { signal: AbortSignal.timeout(30_000) })).json();

/** @type {() => Promise<Fleet>} */
export const fetchFleet = async () => (await call("fleet", { signal: AbortSignal.timeout(30_000) })).json();

/** @type {(action: string, order: object) => Promise<{report: string, isWhole: boolean}>} */
export async function act(action, order) {
  const response = await call(action, { method: "POST", body: JSON.stringify(order) });
  return { report: await response.text(), isWhole: response.status === 200 };
}
