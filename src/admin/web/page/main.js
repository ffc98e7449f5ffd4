// Keeps the page current for as long as somebody is looking at it.

import { wireButtons } from "./actions.js";
import { adoptTokenFromLink, fetchState, fetchSurvey, hasToken, setToken } from "./api.js";
import { showForecast, showRedis } from "./redis.js";
import { notice, showNotices, showTables } from "./tables.js";
import { age, find, update } from "./text.js";
import { showTraffic } from "./traffic.js";

/** @import {State, Survey} from "./api.js" */

const STATE_EVERY_MS = 2000;
const SURVEY_EVERY_MS = 15_000;

/** @type {State | undefined} */
let state;
/** @type {Survey | undefined} */
let survey;
let surveyDue = 0;
let latestRequest = 0;
let timer = 0;

function show() {
  if (!state) return;
  const isLocked = !state.is_unlocked;
  document.body.classList.toggle("is-locked", isLocked);
  find("#about").textContent = `${location.host} · v${state.version} · up ${age(state.uptime)}`;
  find("#unlock").hidden = !isLocked;
  find("#unlock-why").textContent = hasToken()
    ? "That token is not this sidecar's. Unless admin_token is set, each start logs a new one."
    : "Key names and buttons need the admin token: admin_token, or the one logged at the start.";
  for (const button of ["#expire", "#warm"]) find(button).toggleAttribute("disabled", isLocked);
  showTraffic(state);
  showTables(state);
  showRedis(state, survey);
  if (survey) showForecast(survey);
}

async function refreshSurvey() {
  surveyDue = Date.now() + SURVEY_EVERY_MS;
  survey = await fetchSurvey().catch(() => survey);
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
  document.body.classList.toggle("is-unreachable", !answer);
  if (!answer) {
    return update(find("#notices"), [notice("red", "No answer", "The sidecar cannot be reached. Still trying.")]);
  }
  if (answer.is_redis_up !== state?.is_redis_up) surveyDue = 0;
  state = answer;
  showNotices(state);
  show();
  if (state.is_unlocked && Date.now() >= surveyDue) await refreshSurvey();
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
wireButtons(() => state?.can_warm ?? false, refreshAll);
document.addEventListener("visibilitychange", refresh);
addEventListener("hashchange", refreshAll);
addEventListener("resize", show);
await refreshAll();
