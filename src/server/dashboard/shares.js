// Who holds what in a job that is spread over replicas, and an operator's ways to change that.

import { call } from "./api.js";
import { fill, h, patch } from "./dom.js";
import { bytes, count, counted, tableName } from "./format.js";
import { ask } from "./forms.js";
import { empty, shortList } from "./pager.js";
import { named } from "./replicas.js";
import { bar, button, field, notice, submitButton, table } from "./widgets.js";

/** @import {Child} from "./dom.js" */
/** @import {Context, Job, Share, Table, TableName} from "./types.js" */

/** `columns` and `cells` are what the list of tables gains, and `onclick` serves the buttons among them.
 * @typedef {{
 *   element: HTMLElement, show: (job: Job) => void, columns: () => string[], cells: (table: Table) => Child[],
 *   onclick: (event: Event) => void,
 * }} Shares */

const SHOWN_HOLDERS = 3;

/** @param {string[]} holders */
function spellHolders(holders) {
  const more = holders.length - SHOWN_HOLDERS;
  return holders.slice(0, SHOWN_HOLDERS).join(", ") + (more > 0 ? ` and ${count(more)} more` : "");
}

/** @type {(share: Share, job: Job) => Child[]} */
function row({ replica, log_bytes, tables, bytes: held, bytes_left, rows_written }, job) {
  const done = Math.max(held - bytes_left, 0);
  const figure = h("span", { class: "muted" }, `${Math.floor((100 * done) / held)}%`);
  const line = h("p", { class: "spread" }, `${bytes(done)} of ${bytes(held)}`, figure);
  return [
    [h("strong", {}, replica), replica === job.owner && [" ", h("span", { class: "tally" }, "Owner")]],
    held > 0 ? h("div", { class: "wide" }, line, bar(`Share of ${replica}`, done / held)) : "–",
    bytes(log_bytes),
    count(tables),
    count(rows_written),
  ];
}

/** Shows nothing while the job is not spread. @type {(context: Context, job_id: string) => Shares} */
export function shares({ daemon, signal }, job_id) {
  /** @type {Job | undefined} */
  let job;
  /** @param {Share[]} some */
  const render = (some) => {
    const rows = some.map((share) => (job ? row(share, job) : []));
    const headings = ["Replica", "Its share of the changes", "#Log to read", "#Tables", "#Rows written"];
    return rows.length ? table(headings, rows) : empty("No such replica has a share.");
  };
  const list = shortList("Find a replica", 10, render, (share, query) => named([share.replica], query));
  const [title, said, evenOut] = [
    h("h2", { tabindex: -1 }),
    h("div", { role: "status", class: "said" }),
    button("Rebalance", rebalance),
  ];
  const heading = h("div", { class: "toolbar" }, title, evenOut);
  const element = h("section", { class: "card flush even shares", hidden: true }, heading, said, list.element);
  /** No table is assigned until the log has been read. */
  const isAssigned = () => !!job?.shares.some((share) => share.tables > 0);
  const steers = () => daemon.role === "operator" && job?.state === "running" && job.shares.length > 1 && isAssigned();
  /** @param {TableName} name */
  const progressOf = ({ schema, table }) =>
    job?.tables.find(({ name }) => name.schema === schema && name.table === table);

  /** @type {(done: string, moved: {ranges: number, bytes: number}) => void} */
  function tell(done, moved) {
    const what = `${counted(moved.ranges, "key range")} changed hands, with ${bytes(moved.bytes)} of changes.`;
    fill(said, moved.ranges ? notice("good", done, what) : notice("", "Nothing had to move."));
    // The dialog is about to close, and the answer may be far from the button that opened it.
    setTimeout(() => title.focus());
  }

  function rebalance() {
    const effect = h("p", {}, "What is left is shared out evenly. Tables that were moved by hand may move again.");
    const submit = async () => tell("Rebalanced.", await call("Rebalance", { job_id }));
    ask(signal, `Rebalance ${job_id}?`, effect, submitButton("Rebalance the job"), submit);
  }

  /** @param {TableName} name */
  function move(name) {
    const holders = progressOf(name)?.holders ?? [];
    const others = job?.shares.filter(({ replica }) => holders.length > 1 || replica !== holders[0]) ?? [];
    const options = others
      .sort((one, other) => one.bytes_left - other.bytes_left)
      .map(({ replica, bytes_left }) => h("option", { value: replica }, `${replica} (${bytes(bytes_left)} left)`));
    const to = h("select", { required: true }, options);
    const effect = h(
      "p",
      {},
      "What is left of ",
      h("code", {}, tableName(name)),
      " goes to one replica, once those that hold it have stopped. It stays there until a rebalance.",
    );
    ask(signal, "Move this table?", [effect, field("To replica", to)], submitButton("Move the table"), async () => {
      const replica = to.value;
      tell(`Moved ${tableName(name)} to ${replica}.`, await call("MoveTable", { job_id, ...name, replica }));
    });
  }

  return {
    element,
    show(next) {
      job = next;
      element.hidden = job.shares.length === 0;
      const hadFocus = document.activeElement === evenOut;
      evenOut.hidden = !steers();
      if (hadFocus && evenOut.hidden) title.focus();
      if (job.state !== "running") fill(said);
      patch(title, "Replicas ", h("span", { class: "tally" }, count(job.shares.length)));
      list.show(job.shares);
    },
    columns: () => (!isAssigned() ? [] : steers() ? ["Held by", "#Action"] : ["Held by"]),
    cells({ name, changes }) {
      // A snapshot has only the busiest tables, and any other may have work left too.
      const known = progressOf(name);
      const isOpen = known ? known.holders.length > 0 && known.applied_rows < known.total_rows : changes > 0;
      const control = {
        type: "button",
        class: "small",
        value: JSON.stringify(name),
        "aria-label": `Move ${tableName(name)}`,
      };
      const holders = known?.holders ?? [];
      return [
        holders.length ? h("span", { title: holders.join(", ") }, spellHolders(holders)) : "–",
        isOpen && h("button", control, "Move"),
      ];
    },
    onclick: ({ target }) => target instanceof HTMLButtonElement && target.value && move(JSON.parse(target.value)),
  };
}
