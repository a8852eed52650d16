// Says how far a job has got, and what that means for its target.

import { isActive, isRecovery, isUndo } from "./api.js";
import { h } from "./dom.js";
import { bytes, count, counted, duration, millis, point, tableName } from "./format.js";
import { bar, facts, notice } from "./widgets.js";

/** @import {Job} from "./types.js" */

/** @type {Record<string, string>} */
export const MODES = {
  apply: "Recovery",
  dry_run: "Dry run",
  verify: "Verification",
  backup: "Backup",
  restore: "Restore",
  drill: "Drill",
  undo_preview: "Preview of an undo",
  undo: "Undo",
};

/** A backup's phases are about its source. @type {Record<string, string>} */
const BACKING_UP = { planning: "Opening a snapshot of the source", writing: "Copying rows to the storage" };

/** Each phase's step, and what a job in it is doing. Folding comes between two checks, and so shares their step.
 * @type {Record<string, string[]>} */
const PHASES = {
  planning: ["Plan", "Listing the log and connecting"],
  reading: ["Read", "Reading the log"],
  folding: ["Check", "Folding each key's changes"],
  preflight: ["Check", "Checking the target"],
  writing: ["Write", "Writing to the target"],
  verifying: ["Verify", "Reading the rows back"],
};

/** @param {Job} job */
export function activity({ state, mode, phase }) {
  if (state === "queued") return "Waiting for memory or a turn";
  if (phase === "reading" && (mode === "restore" || mode === "drill")) return "Reading the backup or the log";
  return (mode === "backup" ? BACKING_UP[phase] : PHASES[phase]?.[1]) ?? "Working";
}

/** Of the current phase, where that can be told. @param {Job} job */
export function fraction(job) {
  // Binlogs are read once to plan, and then a slice at a time between writes.
  const isBinlog = !!job.range?.checkpoint.file;
  const inBytes = job.phase === (isBinlog ? "planning" : "reading");
  const [done, all] = inBytes ? [job.bytes_read, job.bytes_total] : [job.applied_rows, job.total_rows];
  const inRows = job.phase === "writing" || (isBinlog && job.applied_rows > 0 && job.phase !== "verifying");
  const known = job.state !== "queued" && all > 0 && (inBytes || inRows);
  return known ? Math.min(done / all, 1) : undefined;
}

/** Seconds that the last attempt has run. @param {Job} job */
export function elapsed(job) {
  const end = job.state === "running" ? Date.now() : job.end_time && millis(job.end_time);
  return job.start_time && end && job.state !== "queued" ? (end - millis(job.start_time)) / 1000 : undefined;
}

/** @param {Job} job */
function backupVerdict(job) {
  const { backup, deleted_backups: deleted = [] } = job.report ?? {};
  if (job.state !== "succeeded" || !backup?.position) return !isActive(job) && notice("", "No backup was completed.");
  const content = `${counted(backup.rows, "row")} of ${counted(backup.tables, "table")} in ${bytes(backup.size_bytes)}`;
  const retention = deleted.length > 0 && ` Retention has deleted ${deleted.join(", ")}.`;
  return notice(
    "good",
    `Backup ${backup.id} is complete.`,
    `It holds ${content}, as at ${point(backup.position)}.`,
    retention,
  );
}

/** Whether the target can be used. @param {Job} job */
export function verdict(job) {
  const reached = job.report?.reached && point(job.report.reached);
  if (job.mode === "backup") return backupVerdict(job);
  if (isUndo(job)) {
    const title = job.mode === "undo" ? "The undo is complete." : "This is a preview, and nothing was written.";
    return job.state === "succeeded" && notice("good", title);
  }
  if (job.mode === "drill") {
    const detail = `It restored the server${reached ? ` to ${reached}` : ""}, verified it, and cleared the scratch target.`;
    return job.state === "succeeded" && notice("good", "The drill passed.", detail);
  }
  if (job.state === "succeeded" && job.mode === "dry_run") {
    return notice(
      "good",
      "The dry run passed, and nothing was written.",
      reached && `A recovery would reach ${reached}.`,
    );
  }
  if (job.state === "succeeded" && job.mode === "verify") {
    const title = "Verification found no difference in what it compared.";
    return notice(
      "good",
      title,
      reached && `The log was read up to ${reached}. The report lists what was not checked.`,
    );
  }
  if (job.target_state === "consistent") {
    const exception = job.report?.skipped.length ? ", but for what was left out" : "";
    const where = reached && `It was then as the source was at ${reached}${exception}.`;
    return notice(job.state === "succeeded" ? "good" : "", "This job left the target consistent.", where);
  }
  if (job.target_state === "partial") {
    return notice("warn", "The target is partly written.", "Do not use it until this job has succeeded.");
  }
  if (job.target_state === "not_looked_at") {
    const detail = "This job wrote nothing. An earlier one may have left the target partly written.";
    return !isActive(job) && notice("", "The target was not looked at.", detail);
  }
  return !isActive(job) && notice("", "The target is untouched.", "This job changed none of its tables.");
}

/** What it takes to go on from a recovery from binlogs. @param {Job} job */
export function rejoining(job) {
  const { report } = job;
  if (job.state !== "succeeded" || !isRecovery(job) || !report?.reached?.file) return false;
  /** @param {string[]} lines */
  const script = (lines) => lines.map((line) => (/^--|;$/.test(line) ? line : `${line};`)).join("\n");
  const code = (/** @type {string} */ text) => text && h("code", { class: "sql" }, text);
  const content = facts([
    ["GTIDs reached", code(report.reached.gtid_set)],
    ["Left for you to run", code(script(report.follow_up_sql))],
    ["SQL to rejoin", code(script(report.rejoin_sql))],
  ]);
  return content.hasChildNodes() && h("section", { class: "card" }, content);
}

/** To a target or, for a backup, to a storage. @param {Job} job */
const writes = (job) => !["dry_run", "verify", "undo_preview"].includes(job.mode);

/** @param {Job} job */
function phases(job) {
  /** @param {string} phase */
  const stepOf = (phase) => PHASES[phase]?.[0];
  const order = [...new Set(Object.keys(PHASES).map(stepOf))];
  const now = job.state === "queued" ? -1 : job.phase === "done" ? order.length : order.indexOf(stepOf(job.phase));
  const steps = order.map((step, at) => {
    const times = job.report?.phases.filter((time) => stepOf(time.phase) === step).map((time) => time.seconds) ?? [];
    const unused =
      job.mode === "backup"
        ? !["Plan", "Write"].includes(step)
        : { Write: !writes(job), Verify: job.mode === "dry_run" || job.mode === "undo" }[step];
    if ((unused && at !== now) || (job.state === "succeeded" && !times.length)) return false;
    const here = isActive(job) ? "current" : "stopped";
    const state = at < now || job.state === "succeeded" ? "done" : at === now && here;
    const took = times.length > 0 && !isActive(job) && duration(times.reduce((sum, seconds) => sum + seconds));
    const note = state === "stopped" ? "stopped" : took;
    return h("li", { class: state, "aria-current": state === "current" && "step" }, step, note && h("small", {}, note));
  });
  return h("ol", { class: "steps", "aria-label": "Phases" }, steps);
}

/** @param {Job} job */
export function progress(job) {
  const [part, took] = [fraction(job), elapsed(job)];
  /** @type {(done: number, all: number) => import("./dom.js").Child} */
  const share = (done, all) => {
    if (all === 0 && ["waiting", "planning", "reading"].includes(job.phase)) return "–";
    return writes(job) ? [count(done), h("small", {}, ` of ${count(all)}`)] : count(all);
  };
  const left =
    job.state === "running" && job.eta_seconds !== undefined && `about ${duration(Math.ceil(job.eta_seconds))} left`;
  const rate = job.phase === "writing" && job.max_rows_per_second;
  const held = rate && `held to ${count(rate)} rows a second`;
  const status = [part !== undefined && `${Math.floor(part * 100)}%`, left, held].filter(Boolean).join(" · ");
  const ddl = job.state === "running" && job.running_ddl;
  return [
    phases(job),
    isActive(job) &&
      h(
        "div",
        {},
        h("p", { class: "spread" }, h("strong", {}, activity(job)), h("span", {}, status)),
        bar("This phase", part),
      ),
    facts(
      [
        [job.mode === "backup" ? "Rows" : "Changes", share(job.applied_rows, job.total_rows)],
        ["Tables", share(job.tables_done, job.tables_total)],
        ["DDLs", job.mode !== "backup" && !isUndo(job) && share(job.applied_ddls, job.total_ddls)],
        job.phase === "reading" ? ["Log read", bytes(job.bytes_read)] : ["Peak memory", bytes(job.quota_peak_bytes)],
        ["Time", took === undefined ? "–" : duration(took)],
      ],
      "figures",
    ),
    // A fault that is being retried comes first, and tells why nothing moves.
    job.state === "running" && job.warnings.length > 0 && notice("warn", "Warning:", job.warnings[0]),
    ddl &&
      notice("busy", `A DDL has been running for ${duration(ddl.age_seconds)}.`, h("code", { class: "sql" }, ddl.sql)),
  ];
}

/** The tables that are being written, then those with the most left to do. @param {Job} job */
export function busiestTables(job) {
  const open = job.tables.filter((table) => table.applied_rows < table.total_rows).slice(0, 4);
  const rows = open.map(({ name, applied_rows, total_rows }) => {
    const figure = h("span", { class: "muted" }, `${Math.floor((100 * applied_rows) / total_rows)}%`);
    const line = h("p", { class: "spread" }, h("code", {}, tableName(name)), figure);
    return h("div", {}, line, bar(tableName(name), applied_rows / total_rows));
  });
  const none = h("p", { class: "muted" }, "No table is being written.");
  return [h("h2", {}, "Busiest tables"), job.phase === "writing" && rows.length ? rows : none];
}
