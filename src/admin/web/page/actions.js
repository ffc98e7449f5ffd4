// The buttons. Nothing is sent until the dialog is confirmed.

import { act } from "./api.js";
import { isOn } from "./states.js";
import { find, sentence, withCode } from "./text.js";

/**
 * @import {Rule, State} from "./api.js"
 *
 * @typedef {object} Question
 * @property {"expire" | "warm" | "stop-warming" | "degrade" | "protect"} action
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
  text: "Matching protected keys, in every database, expire at random moments in this window. No expiry moves later. Keep locks out of the pattern. This cannot be undone.",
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

/** @type {Question} */
const STOP_WARMING = {
  action: "stop-warming",
  title: "Stop the warm-up?",
  text: "No further page is requested. What has been cached stays.",
  verb: "Stop warm-up",
};

/** @param {string} rule */
const named = (rule) => (rule === "*" ? "every rule" : rule);

/** @type {(rule: string, on: boolean) => Question} */
const protect = (rule, on) => ({
  action: "protect",
  title: `Switch ${named(rule)} ${on ? "on" : "off"}?`,
  text: on
    ? "Protection begins on every sidecar, even where the settings say `observe`."
    : "On every sidecar, held reads are released, and each miss reaches the database as it would on plain Redis. Reads and fills are still counted.",
  verb: on ? "Switch on" : "Switch off",
  order: () => ({ rule, on }),
});

/** @type {Question} */
const RESET = {
  action: "protect",
  title: "Follow the settings again?",
  text: "Every order to switch a rule on or off ends. Each sidecar then protects unless its settings say `observe`.",
  verb: "Follow the settings",
  order: () => ({ rule: "*", on: null }),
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
  find("#protect").onclick = () => ask(protect("*", !state()?.rules.some(isOn)), afterwards);
  find("main").onclick = ({ target }) => {
    const { question, subject = "" } = /** @type {HTMLElement} */ (target).dataset;
    const rule = state()?.rules.find(({ name }) => name === subject);
    /** @type {Record<string, Question | undefined>} */
    const questions = {
      on: protect(subject, true),
      off: protect(subject, false),
      reset: RESET,
      degrade: rule && degrade(rule),
      restore: rule && restore(rule),
      expire: EXPIRE,
      "stop-warming": STOP_WARMING,
    };
    if (question === "expire") /** @type {HTMLInputElement} */ (find("[name=pattern]")).value = subject;
    const chosen = questions[question ?? ""];
    if (chosen) ask(chosen, afterwards);
  };
}
