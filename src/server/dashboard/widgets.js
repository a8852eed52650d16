// The controls that several pages share.

import { h } from "./dom.js";
import { words } from "./format.js";

/** @import {Attributes, Child} from "./dom.js" */

/** @type {Record<string, string>} */
const TONES = {
  running: "busy",
  being_written: "busy",
  not_copying: "bad",
  sealed: "warn",
  succeeded: "good",
  consistent: "good",
  live: "good",
  applied: "good",
  ready: "good",
  whole: "good",
  not_ready: "bad",
  damaged: "bad",
  unfinished: "warn",
  failed: "bad",
  partial: "warn",
  uneven: "warn",
  interrupted: "warn",
  needs_input: "warn",
  stopping: "warn",
  skipped: "warn",
  replaced: "warn",
};

/** For the state of a job, a target, a DDL, a replica or a backup. @param {string} state */
export const badge = (state) => h("span", { class: `badge ${TONES[state] ?? ""}` }, words(state));

/** @type {(label: string, onclick: () => unknown, kind?: string) => HTMLButtonElement} */
export const button = (label, onclick, kind) => h("button", { type: "button", class: kind, onclick }, label);

/** @type {(tone: string, title: string, ...body: Child[]) => HTMLElement} */
export const notice = (tone, title, ...body) =>
  h("div", { class: `notice ${tone}` }, h("strong", {}, title), " ", ...body);

/** @param {unknown} error */
export const failure = (error) =>
  h("p", { class: "notice bad" }, error instanceof Error ? error.message : String(error));

/** @param {Child[]} lines */
export const list = (lines) =>
  h(
    "ul",
    { class: "lines" },
    lines.map((line) => h("li", {}, line)),
  );

/** Leaves out what has no value. @type {(pairs: [string, Child][], kind?: string) => HTMLElement} */
export const facts = (pairs, kind = "facts") =>
  h(
    "dl",
    { class: kind },
    pairs.map(([name, value]) => !!value && h("div", {}, h("dt", {}, name), h("dd", {}, value))),
  );

/** @type {(label: string, value: number | undefined) => HTMLElement} */
export const bar = (label, value) => h("progress", { max: 1, value: value?.toFixed(3), "aria-label": label });

/** A heading that starts with "#" stands over numbers. @type {(headings: string[], rows: Child[][]) => HTMLElement} */
export function table(headings, rows) {
  const columns = headings.map((text) => ({ name: text.replace("#", ""), class: text[0] === "#" && "number" }));
  /** @param {Child[]} cells */
  const row = (cells) =>
    h(
      "tr",
      {},
      columns.map((column, at) => h("td", { class: column.class, "data-name": column.name }, cells[at])),
    );
  const head = columns.map((column) => h("th", { scope: "col", class: column.class }, column.name));
  return h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, rows.map(row)));
}

let ids = 0;
export const newId = () => `id-${ids++}`;

/** For names, URIs and secrets, which no browser should remember or correct. @param {Attributes} attributes */
export const input = (attributes = {}) =>
  h("input", { autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...attributes });

/** @type {(label: Child, control: HTMLElement, hint?: string) => HTMLElement} */
export function field(label, control, hint) {
  control.id = newId();
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  const note = hint && h("small", { id: `${control.id}-hint` }, hint);
  return h("div", { class: "field" }, h("label", { for: control.id }, label), control, note);
}

/** A radio button or a checkbox with its words.
 * @type {(control: HTMLInputElement, title: Child, ...notes: Child[]) => HTMLElement} */
export const choice = (control, title, ...notes) =>
  h(
    "label",
    { class: "choice" },
    control,
    h(
      "span",
      {},
      title,
      notes.map((note) => !!note && h("small", {}, note)),
    ),
  );

/** @type {(label: string, kind?: string) => HTMLButtonElement} */
export const submitButton = (label, kind = "primary") => h("button", { type: "submit", class: kind }, label);

/** @param {Child[]} children */
export const actions = (...children) => h("div", { class: "actions" }, ...children);

/** A button that stays off until `name` has been typed.
 * @type {(name: string, label: string) => [HTMLElement, HTMLElement]} */
export function typedConfirmation(name, label) {
  const go = submitButton(label, "danger");
  const typed = input({ oninput: () => (go.disabled = typed.value.trim() !== name) });
  go.disabled = true;
  return [field(["Type ", h("code", {}, name), " to confirm"], typed), go];
}

/** @type {(panels: [string, HTMLElement][], onselect: () => void) => {element: HTMLElement, buttons: HTMLElement[]}} */
export function tabs(panels, onselect) {
  /** @param {number} chosen */
  const select = (chosen) =>
    buttons.forEach((tab, at) => {
      tab.ariaSelected = String(at === chosen);
      tab.tabIndex = at === chosen ? 0 : -1;
      panels[at][1].hidden = at !== chosen;
    });
  const buttons = panels.map(([name, panel], at) => {
    /** @param {KeyboardEvent} event */
    const onkeydown = (event) => {
      const next = { ArrowLeft: at - 1, ArrowRight: (at + 1) % panels.length, Home: 0, End: -1 }[event.key];
      if (next === undefined) return;
      event.preventDefault();
      buttons.at(next)?.focus();
      buttons.at(next)?.click();
    };
    const onclick = () => {
      select(at);
      onselect();
    };
    Object.assign(panel, { id: newId(), role: "tabpanel", ariaLabel: name, tabIndex: 0 });
    return h("button", { type: "button", role: "tab", "aria-controls": panel.id, onclick, onkeydown }, name);
  });
  select(0);
  const strip = h("div", { role: "tablist" }, buttons);
  return {
    element: h(
      "section",
      { class: "card flush" },
      strip,
      panels.map(([, panel]) => panel),
    ),
    buttons,
  };
}
