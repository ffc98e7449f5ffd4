// The buttons. Nothing is sent until the dialog is confirmed.

import { act } from "./api.js";
import { find, sentence, withCode } from "./text.js";

/**
 * @import {Rule, State} from "./api.js"
 *
 * @typedef {object} Question
 * @property {"expire" | "warm" | "degrade"} action
 * @property {string} title
 * @property {string} text
 * @property {string} [warning]
 * @property {string} [verb] Without one, there is nothing to confirm.
 * @property {(fields: FormData) => object} [order]
 */

/** @type {Question} */
const EXPIRE = {
  action: "expire",
  title: "Expire keys softly?",
  text: "Matching protected keys, in every database, expire at random moments in this window, and are refreshed one by one behind stale values. No expiry moves later. This cannot be undone.",
  verb: "Expire keys",
  order: (fields) => ({
    pattern: fields.get("pattern"),
    seconds: Number(fields.get("seconds")),
    plain: fields.has("plain"),
  }),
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

/** @type {(rule: Rule) => Question} */
const degrade = ({ name, has_fallback }) => ({
  action: "degrade",
  title: `Degrade ${name}?`,
  text: `On every sidecar, this rule's misses stop reaching the database until you restore it. They get the stale value, or else ${has_fallback ? "the rule's `fallback`" : "an error"}.`,
  warning: has_fallback
    ? ""
    : "This rule has no fallback: the application will get errors for keys that are not cached.",
  verb: "Degrade",
  order: () => ({ rule: name, on: true }),
});

/** @type {(rule: Rule) => Question} */
const restore = ({ name }) => ({
  action: "degrade",
  title: `Restore ${name}?`,
  text: "On every sidecar, this rule's misses reach the database again.",
  verb: "Restore",
  order: () => ({ rule: name, on: false }),
});

/** @type {Question | undefined} */
let asked;

/** @type {(tone: string, text: string, stage: "asking" | "working" | "done") => void} */
function showOutcome(tone, text, stage) {
  Object.assign(find("#outcome"), { className: tone, textContent: text });
  find("#proceed").toggleAttribute("disabled", stage === "working");
  find("#proceed").hidden = stage === "done";
  find("#cancel").textContent = stage === "asking" ? "Cancel" : "Close";
  // A button that is hidden or disabled drops the focus.
  if (stage !== "asking") find("#cancel").focus();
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
  form.plain.checked = false;
  showOutcome("red", question.warning ?? "", question.verb ? "asking" : "done");
  find("#cancel").onclick = () => dialog.close();
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (find("#proceed").hidden) return;
    showOutcome("", "Working… It carries on if you close this.", "working");
    // By the time of a slow answer, the dialog may be about something else.
    await act(question.action, question.order?.(new FormData(form)) ?? {}).then(
      ({ report, isWhole }) => {
        const mayRetry = !isWhole && question.action === "expire";
        if (asked === thisTime) showOutcome(isWhole ? "green" : "orange", report, mayRetry ? "asking" : "done");
      },
      (error) => asked === thisTime && showOutcome("red", sentence(error.message), "asking"),
    );
    afterwards();
  };
  dialog.showModal();
}

/** @type {(state: () => State | undefined, afterwards: () => void) => void} */
export function wireButtons(state, afterwards) {
  find("#expire").onclick = () => ask(EXPIRE, afterwards);
  find("#warm").onclick = () => ask(state()?.can_warm ? WARM : CANNOT_WARM, afterwards);
  find("#rules").onclick = ({ target }) => {
    const rule = state()?.rules.find(({ name }) => name === /** @type {HTMLElement} */ (target).dataset.rule);
    if (rule) ask(rule.degraded_by_order ? restore(rule) : degrade(rule), afterwards);
  };
}
