// The form that starts a restore. The job itself refuses a target that holds the same tables.

import { startJob } from "./backups.js";
import { h } from "./dom.js";
import { targetName } from "./format.js";
import { ask, form } from "./forms.js";
import { picker, withPassword } from "./places.js";
import { binlogPoint } from "./positions.js";
import { answered } from "./problem.js";
import { actions, choice, facts, field, input, notice, submitButton, typedConfirmation } from "./widgets.js";

/** @import {Child} from "./dom.js" */
/** @import {Context, Fields} from "./types.js" */

/** By the request's field. @type {Record<string, string>} */
const STOPS = { "": "The end of the log", until: "A point, included", before: "Just before a point" };

/** @returns {{element: HTMLElement, request: () => Fields, inWords: () => string}} */
function stopPicker() {
  const value = input();
  const entry = field("Point", value, "A time with its zone, a GTID, or FILE:POSITION.");
  /** @type {() => boolean} */
  const onchange = () => (entry.hidden = !(value.required = !!kind.value));
  const options = Object.entries(STOPS).map(([value, text]) => h("option", { value }, text));
  const kind = h("select", { onchange }, options);
  onchange();
  return {
    element: h("div", { class: "stack tight" }, field("Restore to", kind), entry),
    request: () => (kind.value ? { [kind.value]: binlogPoint(value.value.trim()) } : {}),
    inWords: () => (kind.value ? `${STOPS[kind.value]}: ${value.value.trim()}` : STOPS[""]),
  };
}

/** @type {(context: Context, chosen?: string) => Child} */
export function restorePage({ daemon, signal }, chosen) {
  document.title = "Restore · Redoubt";
  const heading = h("div", { class: "heading" }, h("h1", {}, "Restore"));
  if (daemon.role !== "operator")
    return [heading, notice("", "Only an operator can start a restore.", "Your token has the viewer role.")];

  const storageUri = input({ required: true, placeholder: "s3://bucket/prefix" });
  const sinkUri = input({ required: true, placeholder: "mysql://user@host:3306/" });
  const password = input({ type: "password", autocomplete: "new-password" });
  /** @param {HTMLElement[]} fields */
  const entry = (...fields) => (daemon.allow_uris ? h("fieldset", { class: "stack tight" }, fields) : undefined);
  const storage = picker("Storage", daemon.storages, entry(field("Storage URI", storageUri)), { chosen });
  const target = picker("Target", daemon.targets, entry(field("Sink URI", sinkUri), field("Password", password)));
  const filter = h("textarea", { rows: 2, spellcheck: "false", placeholder: "shop.orders" });
  const texts = { into: input(), backup: input({ placeholder: "The newest" }), memory_limit: input() };
  const [stop, skipAccounts] = [stopPicker(), h("input", { type: "checkbox" })];

  const confirm = () => {
    /** @type {Fields} */
    const request = {
      ...Object.fromEntries(Object.entries(texts).map(([name, text]) => [name, text.value.trim()])),
      ...stop.request(),
      storage: storage.name() || storageUri.value.trim(),
      target: target.name(),
      sink_uri: target.name() ? "" : withPassword(sinkUri.value.trim(), password.value),
      filter: filter.value
        .split("\n")
        .map((rule) => rule.trim())
        .filter(Boolean),
      skip_accounts: skipAccounts.checked,
    };
    const name = request.target || targetName(request.sink_uri);
    const [typed, go] = typedConfirmation(name, "Start the restore");
    const summary = facts([
      ["Up to", stop.inWords()],
      ["Tables", request.filter.join(", ") || "All"],
      ["Into the schema", request.into],
    ]);
    ask(signal, `Restore into ${name}?`, [summary, typed], go, (answers) =>
      startJob("StartRestore", answered(request, answers)),
    );
  };
  const more = h(
    "div",
    { class: "columns" },
    field("Backup", texts.backup),
    field("Memory quota", texts.memory_limit),
    choice(skipAccounts, "Leave out the accounts"),
  );
  const content = form(
    confirm,
    h("div", { class: "columns" }, storage.element, target.element),
    stop.element,
    h(
      "div",
      { class: "columns" },
      field("Table rules", filter, "One a line. Without any, the whole server is restored."),
      field("Into the schema", texts.into, "Puts those tables beside the live ones."),
    ),
    h("details", {}, h("summary", {}, "More options"), more),
    actions(submitButton("Continue")),
  );
  return [heading, h("section", { class: "card" }, content)];
}
