// The states of a rule or a sidecar, as the page names them.

/** @import {Diagnosis, Rule} from "./api.js" */

/**
 * The gravest first.
 * @type {Record<Diagnosis, [tone: string, name: string]>}
 */
export const DIAGNOSES = {
  redis_down: ["red", "Redis is down"],
  redis_full: ["red", "Redis is full"],
  writes_refused: ["red", "Writes refused"],
  turning_away: ["red", "Reads turned away"],
  flush: ["red", "Flushed"],
  restart: ["red", "Restarted"],
  avalanche: ["red", "Avalanche"],
  penetration: ["red", "Penetration"],
  breakdown: ["orange", "Breakdown"],
  overwrites: ["orange", "Overwrites"],
  wasted_holds: ["orange", "Wasted holds"],
  low_hit_rate: ["orange", "Low hit rate"],
  healthy: ["green", "Healthy"],
};

/**
 * A sidecar of a later release may name a state that this page does not know.
 * @type {(name: string) => [tone: string, name: string]}
 */
export const describe = (name) =>
  Object.hasOwn(DIAGNOSES, name) ? DIAGNOSES[/** @type {Diagnosis} */ (name)] : ["orange", name];

/** @param {Rule} rule */
export const isOn = ({ protection }) => protection === "on" || protection === "switched_on";
