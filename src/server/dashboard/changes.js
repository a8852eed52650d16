// From a timeline of each table's changes to a transaction, its rows and its undo; and the history of one row.

import { call } from "./api.js";
import { fill, h } from "./dom.js";
import { clock, count, counted, instant, tableName, transaction, words } from "./format.js";
import { form } from "./forms.js";
import { empty } from "./pager.js";
import { timeOf } from "./positions.js";
import { preview } from "./undo.js";
import { actions, button, failure, field, input, notice, submitButton, table } from "./widgets.js";

/** @import {Child} from "./dom.js" */
/** @import {Activity, Context, Fields, Position, RowChange, Value} from "./types.js" */

const SHOWN_CHANGES = 100;
/** A transaction stands out if it has this many times the changes of the table's middle one, and this many at least. */
const [MASS_FACTOR, MASS_CHANGES] = [10, 100];

/** @param {Position} position */
const nameOf = (position) => (position.file ? transaction(position) : String(position.tso));

/** @param {Value} [value] */
const shown = (value) => value && (value.text === undefined ? h("em", {}, "NULL") : h("code", {}, value.text));

/** @type {(change: RowChange, open?: (position: Position) => unknown) => Child[]} */
function row({ position, table: name, kind, key, columns, statement, connection }, open) {
  const values = columns.map(({ name, before, after }) =>
    h("div", {}, `${name}: `, shown(before), before && after && " → ", shown(after)),
  );
  return [
    [position.time && clock(position.time), " ", open && button(nameOf(position), () => open(position), "quiet")],
    [
      `${words(kind)} ${tableName(name)}`,
      h("small", {}, key.map((part) => `${part.name} = ${part.after?.text}`).join(", ")),
    ],
    [values, statement && h("small", {}, connection ? `By connection ${connection}: ` : "By: ", statement)],
  ];
}

/** @type {(request: Fields, signal: AbortSignal, open?: (position: Position) => unknown) => Promise<Child>} */
async function history(request, signal, open) {
  /** @type {{changes: RowChange[], omitted: number, warnings: string[]}} */
  const { changes, omitted, warnings } = await call("GetHistory", { ...request, limit: SHOWN_CHANGES }, signal);
  return [
    warnings.map((warning) => notice("warn", "Warning:", warning)),
    changes.length
      ? table(
          ["Committed", "Row", "Values"],
          changes.map((change) => row(change, open)),
        )
      : empty("The log has no such change."),
    omitted > 0 && h("p", { class: "muted" }, `And ${count(omitted)} more.`),
  ];
}

/** @type {(activity: Activity, open: (position: Position) => unknown) => Child} */
function timelines({ tables, bucket_seconds: width, truncated }, open) {
  const starts = tables.flatMap(({ buckets }) => buckets.map((bucket) => bucket.start_time.seconds));
  if (!starts.length) return empty("The log has no changes in that time.");
  const [first, last] = [Math.min(...starts), Math.max(...starts) + width];
  const lines = tables.map(({ name, buckets }) => {
    const sizes = buckets.map((bucket) => bucket.largest_changes).sort((a, b) => a - b);
    const [usual, highest] = [sizes[(sizes.length - 1) >> 1], Math.max(...buckets.map((bucket) => bucket.changes))];
    const bars = buckets.map(({ start_time, changes, largest, largest_changes }) => {
      const title = `${clock(start_time)}: ${counted(changes, "change")} of ${tableName(name)}, ${count(largest_changes)} by ${nameOf(largest)}`;
      const isMass = largest_changes >= MASS_CHANGES && (sizes.length === 1 || largest_changes >= MASS_FACTOR * usual);
      const bar = h("button", {
        type: "button",
        class: isMass && "mass",
        title,
        "aria-label": title,
        onclick: () => open(largest),
      });
      bar.style.setProperty("--from", String((start_time.seconds - first) / (last - first)));
      bar.style.setProperty("--width", String(width / (last - first)));
      bar.style.setProperty("--height", String(changes / highest));
      return bar;
    });
    const total = counted(
      buckets.reduce((sum, bucket) => sum + bucket.changes, 0),
      "change",
    );
    return h(
      "div",
      {},
      h("p", { class: "spread" }, h("code", {}, tableName(name)), h("small", {}, total)),
      h("div", { class: "activity" }, bars),
    );
  });
  const ends = [first, last].map((second) => h("small", {}, instant(second * 1000).replace(".000", "")));
  return [
    h("p", { class: "muted" }, "A bar opens its largest transaction. A red one is far larger than the table's others."),
    lines,
    h("p", { class: "spread" }, ends),
    truncated && notice("warn", "More tables have changes.", "Narrow them with a rule."),
  ];
}

/** @param {Context} context @returns {Child} */
export function changesPage({ daemon, signal }) {
  document.title = "Changes · Redoubt";
  const heading = h("div", { class: "heading" }, h("h1", {}, "Changes"));
  if (daemon.role !== "operator")
    return [heading, notice("", "Only an operator can see rows.", "Your token has the viewer role.")];

  const storage = h(
    "select",
    { required: true },
    daemon.storages.map(({ name }) => h("option", {}, name)),
  );
  const target = h(
    "select",
    { "data-field": "target" },
    h("option", { value: "" }, "None"),
    daemon.targets.map(({ name }) => h("option", {}, name)),
  );
  const [since, rule] = [
    input({ placeholder: "The log's start" }),
    input({ placeholder: "shop.*", "data-field": "filter" }),
  ];
  const [name, key] = [
    input({ required: true, placeholder: "shop.orders", "data-field": "table" }),
    input({ required: true, "data-field": "key" }),
  ];
  const [found, chosen] = [
    h("section", { class: "card stack", hidden: true }),
    h("section", { class: "card stack", hidden: true }),
  ];
  const asked = () => ({ storage: storage.value, since: since.value.trim() ? timeOf(since.value.trim()) : undefined });
  let opened = new AbortController();

  /** @param {Position} position */
  async function open(position) {
    opened.abort();
    opened = new AbortController();
    const [own, from] = [AbortSignal.any([signal, opened.signal]), storage.value];
    const [title, rows, outcome] = [
      h("h2", { tabindex: -1 }, `Transaction ${nameOf(position)}`),
      h("div", { class: "stack tight" }),
      h("div", { class: "stack" }),
    ];
    const submit = () => {
      if (!target.value) throw new Error("Choose the live server above.");
      return preview(own, { storage: from, target: target.value, transactions: [position] }, outcome);
    };
    fill(
      Object.assign(chosen, { hidden: false }),
      title,
      form(submit, actions(submitButton("Preview its undo"))),
      outcome,
      rows,
    );
    title.focus();
    fill(rows, await history({ storage: from, target: target.value, transaction: position }, own).catch(failure));
  }

  /** @param {Child} content */
  const show = (content) => fill(Object.assign(found, { hidden: false }), content);
  const showTimelines = async () => {
    const filter = rule.value.trim() ? [rule.value.trim()] : [];
    show(timelines(await call("GetActivity", { ...asked(), filter }, signal), open));
  };
  const showRow = async () => {
    const [, schema = "", table = ""] = /^([^.]*)\.(.*)$/s.exec(name.value.trim()) ?? [];
    const request = {
      ...asked(),
      target: target.value,
      table: { schema, table },
      key: key.value.split(",").map((part) => part.trim()),
    };
    show(await history(request, signal, open));
  };
  const places = h(
    "div",
    { class: "columns" },
    field("Storage", storage),
    field("Live server", target, "It names the columns, and takes the undo."),
    field("Since", since, "A time with its zone."),
  );
  const forms = h(
    "div",
    { class: "columns" },
    form(showTimelines, field("Table rule", rule), actions(submitButton("Show the timeline"))),
    form(
      showRow,
      field("Table", name),
      field("Key", key, "With commas between its columns."),
      actions(submitButton("Show the row's history")),
    ),
  );
  return [heading, h("div", { class: "stack" }, h("section", { class: "card stack" }, places, forms), found, chosen)];
}
