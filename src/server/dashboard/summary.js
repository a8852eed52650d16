// The last step of a guided start: what the recovery is going to do, in words.

import { statement } from "./details.js";
import { h } from "./dom.js";
import { bytes, count, point, spelled, targetName, withoutLogin, withoutSecrets } from "./format.js";
import { facts, list } from "./widgets.js";

/** @import {Child} from "./dom.js" */
/** @import {Answer, Daemon, Fields, Job} from "./types.js" */

/** A request, with the answers that are part of it, and what the log has at those of its points that were picked.
 * @typedef {{request: Fields, answers: Answer[], describe: (position: Fields) => string | undefined}} Plan */

/** @param {Answer} answer @returns {Child} */
export const inWords = ({ meaning, text, cause }) => [
  text ? `${meaning}: ${withoutLogin(text)}` : meaning,
  h("small", {}, cause),
];

/** @type {(plan: Plan, checked?: Job) => Child} */
function stopPoint({ request: { until, before }, describe }, checked) {
  const next = (before ?? until) && describe(before ?? until);
  if (before) return [`Just before ${spelled(before)}`, next && statement(next)];
  // In a redo log, the point before a DDL is one to stop at.
  if (until) return next && until.tso ? [`${spelled(until)}, just before`, statement(next)] : spelled(until);
  return checked?.stop ? `The end of the log, in the dry run ${point(checked.stop)}` : "The end of the log";
}

/** `checked` is the dry run, if there was one. @type {(plan: Plan, daemon: Daemon, checked?: Job) => HTMLElement} */
export function summary(plan, daemon, checked) {
  const { request, answers, describe } = plan;
  const { from, from_backup, max_rows_per_second: rate } = request;
  const work = checked && [checked.total_rows, checked.tables_total, checked.total_ddls].map(count);
  /** @type {Child[]} */
  const skips = (request.skip_gtids ?? []).map((/** @type {Fields} */ one) => {
    const what = describe(one);
    return [spelled(one), what && statement(what)];
  });
  return facts([
    ["Storage", checked?.storage ?? withoutSecrets(request.storage)],
    ["Changefeed", !from && !from_backup && (checked?.report?.changefeed ?? request.changefeed)],
    ["Target", h("strong", {}, request.target || targetName(request.sink_uri))],
    ["Its address", daemon.targets.find((place) => place.name === request.target)?.location],
    ["Target stands at", from ? spelled(from) : from_backup && `The backup ${withoutSecrets(from_backup)}`],
    ["Stop point", stopPoint(plan, checked)],
    ["Transactions left out", skips.length > 0 && list(skips)],
    ["The dry run left out", !!checked?.report?.skipped.length && list(checked.report.skipped)],
    ["To replay", work && `Changes: ${work[0]} · Tables: ${work[1]} · DDLs: ${work[2]}`],
    ["Table rules", request.filter.map(withoutLogin).join(", ")],
    ["Time zone", request.time_zone],
    ["Your answers", answers.length > 0 && list(answers.map(inWords))],
    ["Rate", rate ? `At most ${count(rate)} rows a second` : "No limit"],
    ["Memory quota", request.memory_limit || bytes(daemon.job_memory_limit_bytes)],
    ["Replicas", request.replicas > 1 && `Up to ${request.replicas} share the work`],
    ["Verification", request.verify ? "Every touched row is read back" : "None"],
    ["Dry run", checked ? "Passed" : "Skipped. The job runs the same checks before its first write"],
  ]);
}
