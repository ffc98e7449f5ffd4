// Keeps the page current for as long as somebody is looking at it.

import { wireButtons } from "./actions.js";
import { adoptTokenFromLink, fetchFleet, fetchState, fetchSurvey, hasToken, setToken } from "./api.js";
import { showComparison, showFleet } from "./fleet.js";
import { showNotices, showSilence } from "./notices.js";
import { hideForecast, showForecast, showRedis } from "./redis.js";
import { isOn } from "./states.js";
import { showTables } from "./tables.js";
import { age, find } from "./text.js";
import { showTraffic } from "./traffic.js";

/** @import {Fleet, State, Survey} from "./api.js" */

const STATE_EVERY_MS = 2000;
const SURVEY_EVERY_MS = 15_000;

/** @type {State | undefined} */
let state;
/** @type {Survey | undefined} */
let survey;
/** @type {Fleet | undefined} */
let fleet;
let isAskingFleet = false;
let isReachable = true;
let surveyDue = 0;
let latestRequest = 0;
let timer = 0;

function show() {
  document.body.classList.toggle("is-unreachable", !isReachable);
  if (!state || !isReachable) return showSilence(state);
  const isLocked = !state.is_unlocked;
  document.body.classList.toggle("is-locked", isLocked);
  find("#about").textContent = `${location.host} · v${state.version} · up ${age(state.uptime)}`;
  find("#unlock").hidden = !isLocked;
  find("#unlock").classList.toggle("red", hasToken());
  find("#token").ariaInvalid = String(hasToken());
  find("#unlock-why").textContent = hasToken()
    ? "Wrong token: it is not this sidecar's. Unless admin_token is set, each start logs a new one."
    : "Key names and buttons need the admin token: admin_token, or the one logged at the start.";
  for (const button of ["#expire", "#warm"]) find(button).toggleAttribute("disabled", isLocked);
  find("#protect").toggleAttribute("disabled", isLocked || state.rules.length === 0);
  find("#protect").textContent = state.rules.some(isOn) ? "Switch off…" : "Switch on…";
  showNotices(state, survey, fleet);
  showFleet(state, fleet);
  showComparison(state, fleet);
  showTraffic(state);
  showTables(state);
  showRedis(state, survey);
  if (survey) showForecast(survey);
  else hideForecast();
}

async function refreshSurvey() {
  surveyDue = Date.now() + SURVEY_EVERY_MS;
  survey = await fetchSurvey().catch(() => undefined);
  show();
}

async function refreshFleet() {
  isAskingFleet = true;
  fleet = await fetchFleet().catch(() => undefined);
  isAskingFleet = false;
  show();
}

async function refresh() {
  clearTimeout(timer);
  if (document.hidden) return;
  const request = ++latestRequest;
  const span = /** @type {HTMLInputElement} */ (find("#span :checked")).value;
  const answer = await fetchState(span).catch(() => undefined);
  if (request !== latestRequest) return;
  timer = window.setTimeout(refresh, STATE_EVERY_MS);
  isReachable = answer !== undefined;
  const maySurvey = answer?.is_unlocked && answer.is_redis_up;
  // What Redis held before an outage or a restart may be gone.
  if (answer && (!maySurvey || answer.uptime < (state?.uptime ?? 0))) [survey, surveyDue] = [undefined, 0];
  if (answer && !answer.is_unlocked) fleet = undefined;
  state = answer ?? state;
  show();
  if (answer?.is_unlocked && !isAskingFleet) void refreshFleet();
  if (maySurvey && Date.now() >= surveyDue) await refreshSurvey();
}

function refreshAll() {
  adoptTokenFromLink();
  surveyDue = 0;
  return refresh();
}

find("#unlock").onsubmit = (event) => {
  event.preventDefault();
  const input = /** @type {HTMLInputElement} */ (find("#token"));
  setToken(input.value);
  input.value = "";
  return refreshAll();
};
find("#span").onchange = refresh;
wireButtons(() => state, refreshAll);
document.addEventListener("visibilitychange", refresh);
addEventListener("hashchange", refreshAll);
addEventListener("resize", () => state && show());
await refreshAll();
