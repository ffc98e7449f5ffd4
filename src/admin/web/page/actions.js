// The buttons. Nothing is sent until the dialog is confirmed.

import { act } from "./api.js";
import { find, withCode } from "./text.js";

/**
 * @typedef {object} Question
 * @property {"expire" | "warm" | "degrade"} action
 * @property {string} title
 * @property {string} text
 * @property {string} [verb] Without one, there is nothing to confirm.
 * @property {(fields: FormData) => object} [order]
 */

/** @type {Question} */
const EXPIRE = {
  action: "expire",
  title: "Expire keys softly?",
  text: "Matching protected keys, in every database, expire at random moments in this window, and are refreshed one by one behind stale values. No expiry moves later. This cannot be undone.",
  verb: "Expire keys",
  order: (fields) => ({ pattern: fields.get("pattern"), seconds: Number(fields.get("seconds")) }),
};

/** @type {Question} */
const WARM = {
  action: "warm",
  title: "Warm the cache up?",
  text: "snowshed requests the pages named in `[warm]` from the application, one at a time. Each page that is not cached costs its queries.",
  verb: "Start warm-up",
};

/** @type {Question} */
const CANNOT_WARM = {
  action: "warm",
  title: "Warm-up is not set up",
  text: "Add a `[warm]` section to the settings, with the application's address as `base`, and `urls` or `access_log`.",
};

/** @type {(rule: string, on: boolean) => Question} */
const degrade = (rule, on) => ({
  action: "degrade",
  title: `${on ? "Degrade" : "Restore"} ${rule}?`,
  text: on
    ? "On every sidecar, this rule's misses stop reaching the database until you restore it. They get the stale value, else the rule's `fallback`, else an error."
    : "On every sidecar, this rule's misses reach the database again.",
  verb: on ? "Degrade" : "Restore",
  order: () => ({ rule, on }),
});

/** @type {Question | undefined} */
let asked;

/** @type {(tone: string, text: string, stage: "asking" | "working" | "done") => void} */
function showOutcome(tone, text, stage) {
  Object.assign(find("#outcome"), { className: tone, textContent: text });
  find("#proceed").toggleAttribute("disabled", stage === "working");
  find("#proceed").hidden = stage === "done";
  find("#cancel").textContent = stage === "asking" ? "Cancel" : "Close";
}

/** @type {(question: Question, afterwards: () => void) => void} */
function ask(question, afterwards) {
  const dialog = /** @type {HTMLDialogElement} */ (find("#confirm"));
  const form = /** @type {HTMLFormElement} */ (find("#confirm form"));
  const thisTime = { ...question };
  asked = thisTime;
  find("#confirm-title").textContent = question.title;
  find("#confirm-text").replaceChildren(...withCode(question.text));
  find("#expiry-fields").toggleAttribute("disabled", question.action !== "expire");
  find("#proceed").textContent = question.verb ?? "";
  showOutcome("", "", question.verb ? "asking" : "done");
  find("#cancel").onclick = () => dialog.close();
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (find("#proceed").hidden) return;
    showOutcome("", "Working… It carries on if you close this.", "working");
    // By the time of a slow answer, the dialog may be about something else.
    await act(question.action, question.order?.(new FormData(form)) ?? {}).then(
      (report) => asked === thisTime && showOutcome("green", report, "done"),
      (error) => asked === thisTime && showOutcome("red", error.message, "asking"),
    );
    afterwards();
  };
  dialog.showModal();
}

/** @type {(canWarm: () => boolean, afterwards: () => void) => void} */
export function wireButtons(canWarm, afterwards) {
  find("#expire").onclick = () => ask(EXPIRE, afterwards);
  find("#warm").onclick = () => ask(canWarm() ? WARM : CANNOT_WARM, afterwards);
  find("#rules").onclick = ({ target }) => {
    const { rule, to } = /** @type {HTMLElement} */ (target).dataset;
    if (rule !== undefined) ask(degrade(rule, to === "on"), afterwards);
  };
}
