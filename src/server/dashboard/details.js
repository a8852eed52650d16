// The tabs of a job: its tables, DDLs, warnings, report and request.

import { call, isActive, isRecovery, sleep } from "./api.js";
import { h, patch } from "./dom.js";
import { bytes, clock, count, moment, point, tableName, transaction, tsoTime } from "./format.js";
import { empty, pager, slice } from "./pager.js";
import { badge, button, facts, list, table, tabs } from "./widgets.js";

/** @import {Shares} from "./shares.js" */
/** @import {Ddl, Job, Report, Table} from "./types.js" */

const PAGE = 25;
const SHOWN_REPORT_LINES = 300;
/** Laying out a megabyte of SQL would freeze the page. */
const SHOWN_SQL = 2000;

/** @param {string} sql */
export const statement = (sql) =>
  h("code", { class: "sql" }, sql.length > SHOWN_SQL ? `${sql.slice(0, SHOWN_SQL)}…` : sql);

/** @param {Ddl} ddl */
export const committed = ({ position }) => [
  h("span", { class: "time" }, tsoTime(moment(position))),
  h("small", {}, position.file ? transaction(position) : String(position.tso)),
];

/** @type {(ddls: Ddl[], query: string) => Ddl[]} */
export const matching = (ddls, query) => ddls.filter((ddl) => ddl.sql.toLowerCase().includes(query.toLowerCase()));

/** @param {Table} table */
function readBack({ verification }) {
  if (!verification) return "";
  const { examples, reason, ...counts } = verification;
  const found = Object.entries(counts).filter(([name, number]) => number > 0 || name === "equal");
  const toneIfEqual = counts.unverifiable + counts.partial > 0 ? "warn" : "good";
  const tone = counts.different + counts.missing + counts.extra > 0 ? "bad" : toneIfEqual;
  const summary = found.map(([name, number]) => `${count(number)} ${name}`).join(", ");
  return [h("span", { class: `ink ${tone}` }, summary), reason && h("small", {}, reason), examples.map(statement)];
}

/** @type {(job_id: string, signal: AbortSignal, shares: Shares) => import("./pager.js").Pager} */
function tableList(job_id, signal, shares) {
  return pager("Find a table", async (name_contains, page_token) => {
    /** @type {{tables: Table[], next_page_token: string, total_size: number}} */
    const page = await call("ListTables", { job_id, name_contains, page_token, page_size: PAGE }, signal);
    const headings = ["Table", "#Changes", "#Rows written", "#Rows deleted", "#DDLs"];
    const [isVerified, held] = [page.tables.some((one) => one.verification), shares.columns()];
    if (isVerified) headings.push("#Read back");
    const rows = page.tables.map((one) => [
      [
        h("code", {}, tableName(one.name)),
        one.dependent_rows.map((row) => h("small", {}, `Depends on a skipped transaction: ${row}`)),
      ],
      ...[one.changes, one.rows_written, one.rows_deleted, one.ddls].map(count),
      ...(isVerified ? [readBack(one)] : []),
      ...(held.length ? shares.cells(one) : []),
    ]);
    const none = empty(name_contains ? "No table has such a name." : "Tables are listed once the log has been read.");
    return {
      content: rows.length ? table([...headings, ...held], rows) : none,
      length: rows.length,
      next: page.next_page_token,
      total: page.total_size,
    };
  });
}

/** @type {(ddls: Ddl[], hasEnded: boolean) => HTMLElement} */
function ddlTable(ddls, hasEnded) {
  const rows = ddls.map((ddl) => [
    committed(ddl),
    [statement(ddl.sql), (ddl.rewrites ?? []).map((rewrite) => h("small", {}, `Rewritten: ${rewrite}`))],
    badge(ddl.after_stop ? "after the stop" : ddl.outcome === "pending" && hasEnded ? "not run" : (ddl.outcome ?? "")),
  ]);
  return rows.length ? table(["Committed", "Statement", "Outcome"], rows) : empty("No DDLs.");
}

/** What was overridden, not checked, left out or warned of. @type {(job: Job, report?: Report) => [string, string[]][]} */
export function remarks(job, report) {
  /** @type {[string, string[]][]} */
  const lists = [
    ["Warnings", [...new Set([...job.warnings, ...(report?.warnings ?? [])])]],
    ["Overridden", report?.overridden ?? []],
    ["Not checked", report?.not_checked ?? []],
    ["Left out", report?.skipped ?? []],
  ];
  return lists.filter(([, lines]) => lines.length);
}

/** @type {(job: Job, report?: Report) => HTMLElement} */
const about = (job, report) =>
  facts([
    ["Storage", job.storage],
    ["Changefeed", !job.range?.checkpoint.file && report?.changefeed],
    ["Source", job.source],
    ["Backup", report?.backup?.id],
    ["Target", job.target],
    [job.range?.checkpoint.file ? "Starts at" : "Log starts after", job.range && point(job.range.checkpoint)],
    ["GTIDs at the start", job.range?.checkpoint.gtid_set],
    ["Log ends at", job.range && !job.range.checkpoint.file && point(job.range.resolved)],
    ["Stop point", job.stop && point(job.stop)],
    ["Written up to", isRecovery(job) && job.checkpoint && point(job.checkpoint)],
    ["Created", `${clock(job.create_time)} by ${job.created_by}`],
    ["Last started", job.start_time && clock(job.start_time)],
    ["Ended", !isActive(job) && job.end_time && clock(job.end_time)],
    ["Owner", job.owner],
    ["Attempts", count(job.attempts)],
    ["Interruptions", count(job.interruptions)],
    ["Faults retried", count(job.retries)],
    ["Log read", `${bytes(job.bytes_read)} of ${bytes(job.bytes_total)}`],
    ["Memory quota", bytes(job.quota_limit_bytes)],
    [
      "Labels",
      Object.entries(job.labels)
        .map(([name, value]) => `${name}=${value}`)
        .join(", "),
    ],
  ]);

/** @type {(name: string, text: string) => void} */
function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/plain" }));
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

/** @type {(job_id: string, signal: AbortSignal, shares: Shares) =>
 *   {element: HTMLElement, show: (job: Job) => void, ddls: () => Ddl[]}} */
export function details(job_id, signal, shares) {
  /** @type {Job | undefined} */
  let job;
  /** @type {Report | undefined} */
  let report;
  /** What the report and the list of tables were last fetched for. */
  let [reported, listed] = ["", ""];
  const tables = tableList(job_id, signal, shares);
  tables.element.addEventListener("click", shares.onclick);
  const ddls = pager("Find a statement", (query, token) =>
    slice(matching(report?.ddls ?? [], query), token, PAGE, (some) => ddlTable(some, !!job && !isActive(job))),
  );
  const [warnings, request] = [h("div", { class: "padded stack tight" }), h("div", { class: "padded" })];
  const [text, extent] = [h("pre", { tabindex: 0 }), h("span", { class: "muted" })];
  const save = button("Download the report", () => download(`${job_id}.txt`, report?.text ?? ""));
  const strip = tabs(
    [
      ["Tables", tables.element],
      ["DDLs", ddls.element],
      ["Warnings", warnings],
      ["Report", h("div", {}, h("div", { class: "toolbar" }, save, extent), text)],
      ["Details", request],
    ],
    // Warnings and the text change without the job moving on, so a look at a tab fetches the report again.
    () => (reported = ""),
  );

  /** @param {Job} next */
  function show(next) {
    job = next;
    const lists = remarks(job, report);
    const sizes = [job.tables_total, report?.ddls.length ?? 0, lists.flatMap(([, lines]) => lines).length];
    ["Tables", "DDLs", "Warnings"].forEach((name, at) => {
      patch(
        strip.buttons[at],
        name,
        sizes[at] > 0 && [" ", h("span", { class: at === 2 ? "tally warn" : "tally" }, count(sizes[at]))],
      );
    });
    patch(
      warnings,
      lists.length ? lists.map(([title, lines]) => [h("h2", {}, title), list(lines)]) : empty("No warnings."),
    );
    patch(request, about(job, report));
  }

  /** The whole report can be megabytes, so it is fetched only when the job has moved on. @param {Job} seen */
  async function refresh(seen) {
    const stage = [seen.state, seen.attempts, seen.phase, seen.applied_ddls].join();
    if (isActive(seen) || listed !== stage) await tables.refresh();
    if (reported === stage) return;
    report = /** @type {Report} */ (await call("GetReport", { job_id }, signal));
    reported = listed = stage;
    const lines = report.text.split("\n", SHOWN_REPORT_LINES + 1);
    const cut = lines.length > SHOWN_REPORT_LINES ? `The first ${SHOWN_REPORT_LINES} lines; the download has all.` : "";
    patch(
      text,
      lines.slice(0, SHOWN_REPORT_LINES).join("\n") || "There is no report until the job has opened the log.",
    );
    patch(extent, isActive(seen) ? `So far. ${cut}` : cut);
    await ddls.refresh();
    show(job ?? seen);
  }

  (async () => {
    // A failed refresh is tried again, and the banner tells of an outage.
    for (; !signal.aborted; await sleep(job ? 1000 : 50)) if (job) await refresh(job).catch(() => {});
  })();
  return { element: strip.element, show, ddls: () => report?.ddls ?? [] };
}
