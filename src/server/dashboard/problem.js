// Shows why a job, a relay or a call has failed, and makes a control of each of its remedies.

import { h } from "./dom.js";
import { counted } from "./format.js";
import { binlogPoint, startOf } from "./positions.js";
import { button, choice, field, input } from "./widgets.js";

/** @import {Answer, Fields, Problem, Remedy} from "./types.js" */

/** The remedies whose call is in `ticks` go with the form that holds them. One whose call is in `others` is a button.
 * @typedef {{ticks?: string[], others?: Record<string, (remedy: Remedy) => void>}} Offers */

/** A request has one field of each pair. */
export const [STOP, START] = [
  ["until", "before"],
  ["from", "from_backup"],
];

/** @type {(text: string) => Fields} */
const anyPoint = (text) => (/^\d+$/.test(text) ? { tso: text } : binlogPoint(text));

/** For the field that a remedy asks for: its label, and the request's fields from the text and the remedy's own.
 * @type {Record<string, [string, ((text: string, given: Fields) => Fields)?]>} */
const INPUTS = {
  from: ["Backup, GTID set or FILE:POSITION", startOf],
  until: ["Point to stop at", (text) => ({ until: anyPoint(text) })],
  before: ["Point to stop before", (text) => ({ before: anyPoint(text) })],
  filter: ["Table rules, with spaces between", (text) => ({ filter: text.split(/\s+/) })],
  replace_ddls: [
    "Statement to run",
    (text, given) => ({ replace_ddls: { [Object.keys(given.replace_ddls)[0]]: text } }),
  ],
  time_zone: ["Time zone, such as UTC or Europe/Oslo"],
  memory_limit: ["New memory quota, such as 2GiB"],
  tmp_dir: ["Directory on the daemon's machine"],
  changefeed: ["Name of the changefeed"],
  into: ["Schema to restore into"],
};

/** Lists and maps add up; anything else is replaced. @type {(request: Fields, more: Fields) => Fields} */
function merged(request, more) {
  const sum = { ...request };
  for (const pair of [STOP, START]) if (pair.some((name) => more[name])) for (const name of pair) delete sum[name];
  for (const [name, value] of Object.entries(more)) {
    if (Array.isArray(value)) sum[name] = [...new Set([...(sum[name] ?? []), ...value])];
    else sum[name] = name === "replace_ddls" ? { ...sum[name], ...value } : value;
  }
  return sum;
}

/** A remedy that has table rules has all that the job is to have.
 * @type {(request: Fields, answers: Answer[]) => Fields} */
export function answered(request, answers) {
  const base = answers.some(({ fields }) => fields.filter) ? { ...request, filter: [] } : request;
  return answers.map(({ fields }) => fields).reduce(merged, base);
}

/** `picked` gives the remedies that are ticked, and throws if a value is wrong.
 * @type {(error: Problem, offers?: Offers) => {element: HTMLElement, picked: () => Answer[]}} */
export function problem(error, { ticks = [], others = {} } = {}) {
  /** @type {(() => Answer[])[]} */
  const answers = [];

  /** @type {(remedy: Remedy, cause: string, rivals: HTMLInputElement[]) => HTMLElement} */
  function offer(remedy, cause, rivals) {
    const { meaning, call, input: asked } = remedy;
    if (others[call])
      return h(
        "p",
        {},
        button(meaning, () => others[call](remedy)),
      );
    if (!ticks.includes(call)) return h("p", { class: "muted" }, `${meaning}.`);
    const [label, read = (/** @type {string} */ text) => ({ [asked]: text })] = INPUTS[asked] ?? [asked];
    const value = asked === "replace_ddls" ? h("textarea", { rows: 3, spellcheck: "false" }) : input();
    const [editor, box] = [field(label, value), h("input", { type: "checkbox" })];
    // The remedies of one problem exclude each other, but unlike radio buttons they can all be left off.
    box.addEventListener("change", () => {
      editor.hidden = !(value.required = box.checked);
      for (const rival of rivals) if (box.checked && rival !== box && rival.checked) rival.click();
    });
    editor.hidden = true;
    rivals.push(box);
    answers.push(() => {
      if (!box.checked) return [];
      const [given, text] = [JSON.parse(remedy.json), value.value.trim()];
      return [{ meaning, cause, text, fields: asked ? read(text, given) : given }];
    });
    return h("div", { class: "stack tight" }, choice(box, meaning), asked && editor);
  }

  const parts = [error, ...error.others].map(({ code, cause, next_step, remedies }) => {
    /** @type {HTMLInputElement[]} */
    const rivals = [];
    return h(
      "div",
      { class: "problem stack tight" },
      h("code", { class: "code" }, code),
      h("p", { class: "cause" }, cause),
      next_step && h("p", {}, h("strong", {}, "Next step: "), next_step),
      remedies.length > 0 && h("p", {}, h("strong", {}, "Ways to go on:")),
      remedies.map((remedy) => offer(remedy, cause, rivals)),
    );
  });
  const rest =
    error.others_omitted > 0 && h("p", { class: "muted" }, `And ${counted(error.others_omitted, "more problem")}.`);
  return { element: h("div", { class: "stack" }, parts, rest), picked: () => answers.flatMap((answer) => answer()) };
}
