// Says how far a job has got, and what that means for its target.

import { isActive } from "./api.js";
import { h } from "./dom.js";
import { bytes, count, duration, millis, point, tableName } from "./format.js";
import { bar, facts, notice } from "./widgets.js";

/** @import {Job} from "./types.js" */

/** @type {Record<string, string>} */
export const MODES = { apply: "Recovery", dry_run: "Dry run", verify: "Verification" };

/** Each phase's name, and what a job in it is doing. @type {Record<string, string[]>} */
const PHASES = {
  planning: ["Plan", "Listing the log and connecting"],
  reading: ["Read", "Reading the log"],
  folding: ["Fold", "Folding each key's changes"],
  preflight: ["Check", "Checking the target"],
  writing: ["Write", "Writing to the target"],
  verifying: ["Verify", "Reading the rows back"],
};

/** @param {Job} job */
export const activity = (job) => (job.state === "queued" ? "Waiting for memory or a turn" : (PHASES[job.phase]?.[1] ?? "Working"));

/** Of the current phase, where that can be told. @param {Job} job */
export function fraction(job) {
  const [done, all] = job.phase === "reading" ? [job.bytes_read, job.bytes_total] : [job.applied_rows, job.total_rows];
  const known = job.state !== "queued" && all > 0 && ["reading", "writing"].includes(job.phase);
  return known ? Math.min(done / all, 1) : undefined;
}

/** Seconds that the last attempt has run. @param {Job} job */
export function elapsed(job) {
  const end = job.state === "running" ? Date.now() : job.end_time && millis(job.end_time);
  return job.start_time && end && job.state !== "queued" ? (end - millis(job.start_time)) / 1000 : undefined;
}

/** Whether the target can be used. @param {Job} job */
export function verdict(job) {
  const reached = job.report?.reached && point(job.report.reached);
  if (job.state === "succeeded" && job.mode === "dry_run") {
    return notice("good", "The dry run passed, and nothing was written.", reached && `A recovery would reach ${reached}.`);
  }
  if (job.state === "succeeded" && job.mode === "verify") {
    return notice("good", "Verification found no difference.", reached && `The log was compared up to ${reached}.`);
  }
  if (job.target_state === "consistent") {
    const where = reached && `It is as the source was at ${reached}.`;
    return notice(job.state === "succeeded" ? "good" : "", "The target is consistent.", where);
  }
  if (job.target_state === "partial") {
    return notice("warn", "The target is partly written.", "Do not use it until this job has succeeded.");
  }
  return !isActive(job) && notice("", "The target is untouched.", "This job changed none of its tables.");
}

/** @param {Job} job */
function phases(job) {
  const order = Object.keys(PHASES);
  const now = job.state === "queued" ? -1 : job.phase === "done" ? order.length : order.indexOf(job.phase);
  const steps = order.map((phase, at) => {
    const time = job.report?.phases.find((time) => time.phase === phase);
    const unused = { writing: job.mode !== "apply", verifying: job.mode === "dry_run" }[phase];
    if ((unused && at !== now) || (job.state === "succeeded" && !time)) return false;
    const state = at < now || job.state === "succeeded" ? "done" : at > now ? "" : isActive(job) ? "current" : "stopped";
    const note = state === "stopped" ? "stopped" : time && !isActive(job) && duration(time.seconds);
    const attributes = { class: state, "aria-current": state === "current" && "step" };
    return h("li", attributes, PHASES[phase][0], note && h("small", {}, note));
  });
  return h("ol", { class: "steps", "aria-label": "Phases" }, steps);
}

/** @param {Job} job */
export function progress(job) {
  const [part, took, writes] = [fraction(job), elapsed(job), job.mode === "apply"];
  /** @type {(done: number, all: number) => import("./dom.js").Child} */
  const share = (done, all) => (writes ? [count(done), h("small", {}, ` of ${count(all)}`)] : count(all));
  const left = job.state === "running" && job.eta_seconds !== undefined && `about ${duration(Math.ceil(job.eta_seconds))} left`;
  const status = [part !== undefined && `${Math.floor(part * 100)}%`, left].filter(Boolean).join(" · ");
  const ddl = job.state === "running" && job.running_ddl;
  return [
    phases(job),
    isActive(job) &&
      h("div", {}, h("p", { class: "spread" }, h("strong", {}, activity(job)), h("span", {}, status)), bar("This phase", part)),
    facts(
      [
        ["Changes", share(job.applied_rows, job.total_rows)],
        ["Tables", share(job.tables_done, job.tables_total)],
        ["DDLs", share(job.applied_ddls, job.total_ddls)],
        ["Log read", bytes(job.bytes_read)],
        ["Peak memory", bytes(job.quota_peak_bytes)],
        ["Time", took === undefined ? "–" : duration(took)],
      ],
      "figures",
    ),
    ddl && notice("busy", `A DDL has been running for ${duration(ddl.age_seconds)}.`, h("code", { class: "sql" }, ddl.sql)),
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
