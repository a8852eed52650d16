// The second step of a guided start from binlogs: where the target stands, what went wrong, and where to stop.

import { call } from "./api.js";
import { committed, statement } from "./details.js";
import { fill, h, patch } from "./dom.js";
import { keep, recall, remember } from "./draft.js";
import { bytes, count, counted, moment, point, spelled, tableName, transaction } from "./format.js";
import { empty, pager, slice } from "./pager.js";
import { binlogPoint, exactly, startOf, timeOf } from "./positions.js";
import { scrubber } from "./timeline.js";
import { button, choice, facts, failure, field, input, list, newId, notice, table } from "./widgets.js";

/** @import {Choices, Fields, Inspection, Position, Range, Suspect, Transaction} from "./types.js" */

/** @param {Transaction} one @returns {Suspect} */
function described({ position, tables, inserts, updates, deletes, statements, size_bytes }) {
  const counts = Object.entries({ insert: inserts, update: updates, delete: deletes, statement: statements });
  const what = counts.filter(([, number]) => number > 0).map(([noun, number]) => counted(number, noun));
  const sql = `${what.join(", ")} in ${tables.map(tableName).join(", ") || "unknown tables"} (${bytes(size_bytes)})`;
  return { position, sql, isChange: true };
}

/** `fields` gives the start, the stop and the skips of a StartApply, and throws if one is wrong. `describe`
 * says what a transaction did that was picked from the list.
 * @param {Fields} log @param {{range: Range}} meta @param {string[]} rules @param {Choices} choices */
export function binlogPoints(log, { range }, rules, { scope, target, onstop, onstart }) {
  /** @type {Inspection | undefined} */
  let found;
  /** Newest first. @type {Suspect[]} */
  let suspects = [];
  /** By name, and kept from one search to the next. @type {Map<string, Position>} */
  const seen = new Map();
  /** @type {Set<string>} */
  const skipped = new Set(recall(`skips ${scope}`));
  let [step, search] = [new AbortController().signal, new AbortController()];

  const name = newId();
  const [atEnd, upTo, before] = [true, false, false].map((checked) => h("input", { type: "radio", name, checked }));
  const from = input({ required: true, placeholder: "backups/night.sql.gz", "data-field": "from from_backup" });
  const typed = input({ placeholder: "2026-12-20T14:30:00Z", "data-field": "until before" });
  const tables = input({ value: rules.join(" "), placeholder: "shop.orders" });
  const [since, until] = [input({ placeholder: "2026-12-20T14:00:00Z" }), input()];
  const save = keep(`stop ${scope}`, { atEnd, upTo, before, typed, since, until });
  keep(`start ${scope} ${target}`, { from });
  const line = scrubber(range, (text) => {
    [typed.value, upTo.checked] = [text, true];
    stopChanged();
  });
  const [summary, reading, outcome] = [h("div"), h("div"), h("p", { role: "status" })];
  const entry = field("Time, GTID or FILE:POSITION", typed);

  const start = () => startOf(from.value.trim());
  /** @type {() => Fields | undefined} */
  const stop = () => (atEnd.checked ? undefined : binlogPoint(typed.value.trim()));

  function stopChanged() {
    save();
    onstop();
    update();
    if (found) listed.refresh();
  }

  function update() {
    let at = moment(range.resolved);
    try {
      const chosen = stop();
      const known = seen.get(typed.value.trim());
      if (chosen) at = moment(known ?? chosen) || at;
      const where = !chosen ? "at the end of the log" : `${before.checked ? "just before" : "after"} `;
      const omits = skipped.size > 0 && `, and leaves out ${[...skipped].join(", ")}`;
      patch(outcome, `The recovery stops ${where}`, chosen && h("strong", {}, spelled(chosen)), omits, ".");
    } catch (error) {
      patch(outcome, h("span", { class: "ink bad" }, /** @type {Error} */ (error).message));
    }
    entry.hidden = atEnd.checked;
    line.show(suspects, before.checked ? at - 1n : at, at);
    const rows = found?.tables.reduce((sum, one) => sum + one.inserts + one.updates + one.deletes, 0) ?? 0;
    const ddls = (found?.ddls.length ?? 0) + (found?.ddls_omitted ?? 0);
    const figures = { Transactions: found?.transactions, Rows: rows, Tables: found?.tables.length, DDLs: ddls };
    /** @type {[string, string][]} */
    const pairs = Object.entries(figures).map(([title, number]) => [title, found ? count(number ?? 0) : "–"]);
    patch(summary, facts([["Log", `${found?.writers[0] ?? ""} binlogs`], ...pairs], "figures"));
  }

  for (const control of [atEnd, upTo, before, typed]) control.addEventListener("input", stopChanged);
  from.addEventListener("input", onstart);

  /** @param {Suspect} suspect */
  function row(suspect) {
    const value = transaction(suspect.position);
    const skip = { type: "button", name: "skip", value, "aria-pressed": String(skipped.has(value)) };
    const stops = { type: "button", value, "aria-pressed": String(before.checked && typed.value.trim() === value) };
    const buttons = [h("button", stops, "Stop just before this"), h("button", skip, "Skip")];
    return [committed(suspect), statement(suspect.sql), h("span", { class: "choices" }, buttons)];
  }
  /** @param {Suspect[]} some */
  const render = (some) =>
    some.length ? table(["Committed", "What it did", "#Action"], some.map(row)) : empty("Nothing of that kind.");
  const kinds = ["DDLs and the largest transactions", "DDLs", "The largest transactions"];
  const kind = h(
    "select",
    { "aria-label": "What to list" },
    kinds.map((text) => h("option", {}, text)),
  );
  const listed = pager(kind, (chosen, token) => {
    const some = suspects.filter(({ isChange }) => chosen === kinds[0] || chosen === kinds[isChange ? 2 : 1]);
    return slice(some, token, 8, render);
  });
  listed.element.className = "framed";
  listed.element.addEventListener("click", ({ target }) => {
    if (!(target instanceof HTMLButtonElement && target.value)) return;
    const picked = suspects.find(({ position }) => transaction(position) === target.value);
    remember(`picked ${scope}`, { ...recall(`picked ${scope}`), [target.value]: picked?.sql });
    if (target.name !== "skip") {
      [typed.value, before.checked] = [target.value, true];
      return stopChanged();
    }
    if (!skipped.delete(target.value)) skipped.add(target.value);
    remember(`skips ${scope}`, [...skipped]);
    update();
    listed.refresh();
  });

  async function read() {
    search.abort();
    search = new AbortController();
    const signal = AbortSignal.any([step, search.signal]);
    fill(reading, h("p", { class: "muted" }, "Reading the log. You need not wait for this."));
    try {
      const [first, last] = [since, until].map(({ value }) => (value.trim() ? timeOf(value.trim()) : undefined));
      const filter = tables.value.split(/\s+/).filter(Boolean);
      const request = { ...log, ...start(), filter, since: first, until: last };
      found = /** @type {Inspection} */ (await call("Inspect", request, signal));
      suspects = [...found.ddls, ...found.largest.map(described)].sort(
        ({ position: one }, { position: other }) => Number(moment(other) - moment(one)) || other.offset - one.offset,
      );
      for (const { position } of suspects) seen.set(transaction(position), position);
      const warnings = [...found.warnings];
      if (found.ddls_omitted) warnings.push(`${count(found.ddls_omitted)} earlier DDLs are not listed.`);
      if (found.first_inexact) {
        const { position } = found.first_inexact;
        warnings.push(
          `${counted(found.inexact_statements, "change")} in statement format cannot be replayed exactly. ` +
            `The first is at ${point(position)}: ${found.first_inexact_reason}.`,
        );
      }
      const odd = warnings.length > 0 && notice("warn", "The log has warnings.", list(warnings));
      fill(reading, h("div", { class: "stack" }, odd, listed.element));
      update();
      await listed.refresh();
    } catch (error) {
      if (!signal.aborted) fill(reading, failure(error));
    }
  }
  /** Enter would submit the form, and so start the dry run. @param {KeyboardEvent} event */
  const onkeydown = (event) => {
    if (event.key !== "Enter" || !(event.target instanceof HTMLInputElement)) return;
    event.preventDefault();
    read();
  };

  from.addEventListener("keydown", onkeydown);
  update();
  const hint = "The backup that it was restored from (a URI, or STORAGE/PATH), a GTID set, or FILE:POSITION.";
  const choices = h(
    "div",
    { class: "columns narrow", role: "radiogroup", "aria-label": "Stop point" },
    choice(atEnd, "The end of the log", "Recovers all that the log holds."),
    choice(upTo, "Up to a point", "Drag the handle, or type it."),
    choice(before, "Just before a point", "Choose it below, or type it."),
  );
  const narrowing = h(
    "div",
    { class: "search", role: "search", onkeydown },
    field("List only these tables", tables),
    field("Since", since),
    field("Until", until),
    button("Search the log", read),
  );
  return {
    elements: [
      field("Where does the target stand?", from, hint),
      summary,
      line.element,
      choices,
      entry,
      outcome,
      narrowing,
      reading,
    ],
    fields: () => ({
      ...start(),
      [before.checked ? "before" : "until"]: stop(),
      skip_gtids: [...skipped].map(exactly),
    }),
    /** @type {(position: Fields) => string | undefined} */
    describe: (position) => recall(`picked ${scope}`)?.[transaction(position)],
    /** @param {AbortSignal} signal */
    inspect(signal) {
      step = signal;
      if (!found) read();
    },
  };
}
