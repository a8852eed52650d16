// The backups of one storage, and what an operator can do with them.

import { call } from "./api.js";
import { fill, h } from "./dom.js";
import { bytes, clock, count, counted } from "./format.js";
import { ask } from "./forms.js";
import { empty } from "./pager.js";
import { picker } from "./places.js";
import { answered } from "./problem.js";
import { readiness, readinessBadge } from "./readiness.js";
import { sourcePicker } from "./relays.js";
import {
  actions,
  badge,
  button,
  failure,
  field,
  input,
  notice,
  submitButton,
  table,
  typedConfirmation,
} from "./widgets.js";

/** @import {Child} from "./dom.js" */
/** @import {Context, Fields, ListedBackup, Readiness} from "./types.js" */

/** Starts a job, and goes to its page. @type {(method: string, request: Fields) => Promise<void>} */
export async function startJob(method, request) {
  location.hash = `#/jobs/${(await call(method, request)).job_id}`;
}

/** @type {(context: Context, storage: string) => void} */
function askBackup({ daemon, signal }, storage) {
  const [source, rate] = [sourcePicker(daemon), input({ type: "number", min: 0, placeholder: "No limit" })];
  const body = [source.element, field("Rows a second, at most", rate)];
  ask(signal, `Back up into ${storage}`, body, submitButton("Start the backup"), () =>
    startJob("StartBackup", { storage, ...source.request(), max_rows_per_second: rate.valueAsNumber || 0 }),
  );
}

/** @type {(context: Context, storage: string) => void} */
function askDrill({ daemon, signal }, storage) {
  const target = picker("Target", daemon.targets);
  const effect = "A drill restores, verifies, and drops again what it has restored. Only a scratch target is taken.";
  ask(signal, `Drill from ${storage}`, [h("p", {}, effect), target.element], submitButton("Start the drill"), () =>
    startJob("StartDrill", { storage, target: target.name() }),
  );
}

/** @type {(signal: AbortSignal, storage: string, backup: string, done: () => unknown) => void} */
function askDelete(signal, storage, backup, done) {
  const [typed, go] = typedConfirmation(backup, "Delete the backup");
  const effect = h("p", {}, "Unless an older backup remains, the time before the next one can no longer be recovered.");
  ask(signal, `Delete ${backup}?`, [effect, typed], go, async (answers) => {
    await call("DeleteBackup", answered({ storage, backup }, answers));
    done();
  });
}

/** @type {(listed: ListedBackup, action: Child) => Child[]} */
function row({ backup, state, error }, action) {
  const { id, position, source, tables, rows, size_bytes } = backup;
  return [
    [h("code", {}, id), source && h("small", {}, `of ${source}`)],
    [badge(state), error && h("small", {}, error.cause)],
    position && [position.time && clock(position.time), h("small", {}, `${position.file}:${position.offset}`)],
    position && count(tables),
    position && count(rows),
    bytes(size_bytes),
    action,
  ];
}

/** @type {(context: Context, chosen?: string) => Child} */
export function backupsPage(context, chosen) {
  const { daemon, signal } = context;
  document.title = "Backups · Redoubt";
  const [title, operates] = [h("h1", {}, "Backups"), daemon.role === "operator"];
  const storage = chosen ?? daemon.storages[0]?.name;
  if (!storage)
    return [h("div", { class: "heading" }, title), notice("", "The daemon has no named storage and no relay.")];

  const [found, listing] = [h("div", { role: "status" }), h("section", { class: "card flush" }, empty("Listing…"))];
  /** @param {string} method */
  const show = async (method) => {
    /** @type {{backups: ListedBackup[]}} */
    const { backups } = await call(method, { storage }, signal);
    /** @param {ListedBackup} listed */
    const remove = ({ backup }) => button("Delete", () => askDelete(signal, storage, backup.id, refresh), "quiet");
    const rows = backups.map((listed) => row(listed, operates && remove(listed)));
    const headings = ["Backup", "State", "Taken", "#Tables", "#Rows", "#Size", ...(operates ? ["Action"] : [])];
    fill(listing, rows.length ? table(headings, rows) : empty("This storage holds no backup."));
    return backups;
  };
  const refresh = () => show("ListBackups").catch((error) => fill(listing, failure(error)));
  /** @type {(label: string, doing: string, work: () => Promise<Child>) => HTMLElement} */
  const slow = (label, doing, work) =>
    button(label, async () => {
      fill(found, notice("busy", doing));
      fill(found, await work().catch(failure));
    });
  const checkFiles = slow("Check every file", "Reading every backup.", async () => {
    const backups = await show("CheckBackups");
    const damaged = backups.filter(({ state }) => state === "damaged").length;
    const whole = backups.filter(({ state }) => state === "whole").length;
    return damaged
      ? notice("bad", `Found ${counted(damaged, "damaged backup")}.`)
      : notice("good", `Read ${counted(whole, "backup")}, and found no flaw.`);
  });
  const checkReadiness = slow("Check readiness", "Reading the newest backup and the log.", async () => {
    /** @type {{servers: Readiness[]}} */
    const {
      servers: [server],
    } = await call("GetReadiness", { storage }, signal);
    return h("section", { class: "card stack tight" }, h("p", {}, readinessBadge(server)), readiness(server));
  });
  const names = new Set([...daemon.storages.map(({ name }) => name), storage]);
  /** @type {HTMLSelectElement} */
  const storages = h(
    "select",
    { "aria-label": "Storage", onchange: () => (location.hash = `#/backups/${storages.value}`) },
    [...names].map((name) => h("option", { selected: name === storage }, name)),
  );
  const offers = actions(
    checkFiles,
    checkReadiness,
    button("Drill", () => askDrill(context, storage)),
    button("Back up now", () => askBackup(context, storage)),
    h("a", { class: "button primary", href: `#/restore/${storage}` }, "Restore"),
  );
  refresh();
  return [
    h("div", { class: "heading" }, h("div", { class: "title" }, title, storages), operates && offers),
    h("div", { class: "stack" }, found, listing),
  ];
}
