// Shows what an undo did or would do, and leads from its preview to the undo itself.

import { call, isActive, watch } from "./api.js";
import { startJob } from "./backups.js";
import { fill, h, patch } from "./dom.js";
import { count, counted, tableName } from "./format.js";
import { ask, form } from "./forms.js";
import { answered, problem } from "./problem.js";
import { actions, button, failure, list, notice, submitButton, table, typedConfirmation } from "./widgets.js";

/** @import {Child} from "./dom.js" */
/** @import {Fields, Job} from "./types.js" */

/** Its counts and its conflicts. @param {Job} job @returns {Child} */
export function undoOutcome({ report }) {
  const undo = report?.undo;
  if (!report || !undo?.tables.length) return false;
  const counts = undo.tables.map(({ name, put_back, reinserted, removed, done_already, conflicts }) => [
    h("code", {}, tableName(name)),
    ...[put_back, reinserted, removed, done_already, conflicts].map(count),
  ]);
  const conflicts = report.conflicts.map((one) => [
    h("code", {}, tableName(one.table)),
    h("code", { class: "sql" }, one.key),
    [one.reason, h("small", {}, one.columns.join(", "))],
  ]);
  const more = undo.conflicts - conflicts.length;
  return h(
    "section",
    { class: "card stack tight", "aria-label": "Rows of the undo" },
    table(["Table", "#Put back", "#Reinserted", "#Removed", "#Done already", "#Conflicts"], counts),
    undo.rebuilt_rows > 0 &&
      h("p", {}, `${counted(undo.rebuilt_rows, "row")} of a cascade came from a backup and the log.`),
    conflicts.length > 0 && [h("h2", {}, "Conflicts"), table(["Table", "Row", "Why it is left"], conflicts)],
    conflicts.length > 0 &&
      more > 0 &&
      h("p", { class: "muted" }, `And ${count(more)} more; the job's report lists them.`),
  );
}

/** Runs the preview of `request` into `place`, and offers to execute the same request.
 * @type {(signal: AbortSignal, request: Fields, place: HTMLElement) => Promise<void>} */
export async function preview(signal, request, place) {
  const { job_id } = /** @type {Job} */ (await call("StartUndo", request, signal));
  const watching = new AbortController();
  const execute = () => {
    const [typed, go] = typedConfirmation(request.target, "Undo it");
    const effect = h("p", {}, "This writes to the live server. Rows in conflict stay as they are.");
    ask(signal, `Undo on ${request.target}?`, [effect, typed], go, () =>
      startJob("StartUndo", { ...request, execute: true }),
    );
  };
  /** @param {Job} job */
  const show = (job) => {
    if (isActive(job)) return patch(place, notice("busy", "Comparing the transaction with the server."));
    watching.abort();
    if (job.error) {
      const fault = problem(job.error, { ticks: ["Resume"] });
      const again = () => preview(signal, answered(request, fault.picked()), place);
      return fill(
        place,
        form(again, h("div", { class: "notice bad" }, fault.element), actions(submitButton("Preview again"))),
      );
    }
    const remarks = [job.report?.warnings, job.report?.not_checked.map((line) => `Not checked: ${line}`)].flatMap(
      (lines) => lines ?? [],
    );
    fill(
      place,
      notice("", "This is a preview, and nothing was written.", h("a", { href: `#/jobs/${job_id}` }, "Its report")),
      undoOutcome(job),
      remarks.length > 0 && list(remarks),
      actions(button("Undo", execute, "danger")),
    );
  };
  watch(job_id, AbortSignal.any([signal, watching.signal]), show).catch((error) => fill(place, failure(error)));
}
