// The second step of a guided start: what the log holds, and where to stop in it.

import { call } from "./api.js";
import { committed, matching, statement } from "./details.js";
import { fill, h, patch } from "./dom.js";
import { keep, recall, remember } from "./draft.js";
import { COUNTER_BITS, bytes, count, counted, tsoTime } from "./format.js";
import { empty, pager, slice } from "./pager.js";
import { parseTime } from "./positions.js";
import { scrubber } from "./timeline.js";
import { choice, facts, failure, field, input, list, newId, notice, table } from "./widgets.js";

/** @import {Choices, Ddl, Fields, Inspection, Range} from "./types.js" */

/** A time covers the whole of its millisecond, as it does for the daemon.
 * @type {(text: string, range: Range) => bigint} */
function parsePoint(text, { checkpoint, resolved }) {
  const millis = parseTime(text);
  const isTime = millis !== undefined;
  if (!isTime && !/^\d+$/.test(text))
    throw new Error("Give a TSO, or a time with its zone, such as 2026-12-20T14:30:00Z.");
  const tso = isTime ? ((BigInt(millis) + 1n) << COUNTER_BITS) - 1n : BigInt(text);
  if (isTime && BigInt(millis) === resolved.tso >> COUNTER_BITS) return resolved.tso;
  if (tso < checkpoint.tso) throw new Error("That is before the log's checkpoint.");
  if (tso > resolved.tso) throw new Error("That is after the end of the log.");
  return tso;
}

/** The log's tables and DDLs fill in when they have been read; nobody has to wait for that. `fields` gives the stop
 * point of a StartApply, and throws if it is wrong. `describe` gives the DDL that follows a point.
 * @param {Fields} log @param {{changefeed: string, range: Range}} meta @param {Choices} choices */
export function stopPoint(log, { changefeed, range }, { scope, onstop }) {
  /** @type {Inspection | undefined} */
  let found;
  const name = newId();
  const [atEnd, earlier] = [h("input", { type: "radio", name, checked: true }), h("input", { type: "radio", name })];
  const typed = input({ placeholder: "2026-12-20T14:30:00Z", "data-field": "until" });
  const save = keep(`stop ${scope}`, { atEnd, earlier, typed });
  const line = scrubber(range, choose);
  const [summary, reading, outcome] = [h("div"), h("div"), h("p", { role: "status" })];
  const entry = field("Time or TSO", typed, "All that committed up to and including this point is replayed.");
  const until = () => (atEnd.checked ? undefined : parsePoint(typed.value.trim(), range));

  function update() {
    let stop = range.resolved.tso;
    try {
      stop = until() ?? stop;
      const later = found?.ddls.filter((ddl) => ddl.position.tso > stop).length;
      const next = found?.ddls.find((ddl) => ddl.position.tso === stop + 1n);
      if (next) remember(`after ${scope}`, { [String(stop)]: next.sql });
      const omits = later ? `, before ${counted(later, "later DDL")}` : "";
      patch(outcome, "The recovery stops at ", h("strong", {}, tsoTime(stop)), ` (TSO ${stop})${omits}.`);
    } catch (error) {
      patch(outcome, h("span", { class: "ink bad" }, /** @type {Error} */ (error).message));
    }
    entry.hidden = atEnd.checked;
    line.show(found?.ddls ?? [], stop, stop);
    const changes = found?.tables.reduce((sum, one) => sum + one.inserts + one.updates + one.deletes, 0) ?? 0;
    const figures = found
      ? [count(changes), count(found.tables.length), count(found.ddls.length), bytes(found.size_bytes)]
      : [];
    /** @type {[string, string][]} */
    const pairs = ["Changes", "Tables", "DDLs", "Size"].map((title, at) => [title, figures[at] ?? "–"]);
    patch(summary, facts([["Changefeed", changefeed], ...pairs], "figures"));
  }

  /** @param {string} text */
  function choose(text) {
    [typed.value, earlier.checked] = [text, true];
    changed();
  }

  function changed() {
    save();
    onstop();
    update();
    if (found) ddls.refresh();
  }
  for (const control of [atEnd, earlier, typed]) control.addEventListener("input", changed);

  /** @param {Ddl} ddl */
  const row = (ddl) => {
    const before = ddl.position.tso - 1n;
    const isChosen = earlier.checked && typed.value.trim() === String(before);
    const pick = h(
      "button",
      { type: "button", value: String(before), "aria-pressed": String(isChosen) },
      "Stop before",
    );
    return [
      committed(ddl),
      statement(ddl.sql),
      before >= range.checkpoint.tso && h("span", { class: "choices" }, pick),
    ];
  };
  /** @param {Ddl[]} ddls */
  const render = (ddls) =>
    ddls.length ? table(["Committed", "Statement", "#Stop point"], ddls.map(row)) : empty("No such DDL.");
  const ddls = pager("Find a statement", (query, token) => slice(matching(found?.ddls ?? [], query), token, 8, render));
  ddls.element.className = "framed";
  ddls.element.addEventListener(
    "click",
    ({ target }) => target instanceof HTMLButtonElement && target.value && choose(target.value),
  );

  /** @param {AbortSignal} signal */
  async function inspect(signal) {
    if (found) return;
    fill(reading, h("p", { class: "muted" }, "Reading the log for its tables and DDLs. You need not wait for this."));
    try {
      found = /** @type {Inspection} */ (await call("Inspect", log, signal));
      const odd = found.warnings.length > 0 && notice("warn", "The log has warnings.", list(found.warnings));
      fill(reading, h("div", { class: "stack" }, odd, found.ddls.length > 0 && ddls.element));
      update();
      await ddls.refresh();
    } catch (error) {
      if (!signal.aborted) fill(reading, failure(error));
    }
  }

  update();
  const choices = h(
    "div",
    { class: "columns", role: "radiogroup", "aria-label": "Stop point" },
    choice(atEnd, "The end of the log", "Recovers all that the log holds."),
    choice(earlier, "An earlier point", "Drag the handle, type a point, or stop before a DDL."),
  );
  return {
    elements: [summary, line.element, choices, entry, outcome, reading],
    fields: () => ({ until: atEnd.checked ? undefined : { tso: String(until()) } }),
    /** @type {(position: Fields) => string | undefined} */
    describe: ({ tso }) => recall(`after ${scope}`)?.[tso],
    inspect,
  };
}
