// Says what state a target is in now, by its own ledger.

import { call, sleep } from "./api.js";
import { h } from "./dom.js";
import { ask } from "./forms.js";
import { clock, counted, point, targetName } from "./format.js";
import { badge, list, notice, typedConfirmation } from "./widgets.js";

/** @import {Child} from "./dom.js" */
/** @import {Offers} from "./problem.js" */
/** @import {Fields, Seal, Target, Writer} from "./types.js" */

/** What a target has answered, or why it has not. @typedef {Target | Error} Look */

const LOOK_EVERY_MS = 3000;

/** @type {Record<string, [string, string]>} */
const STATES = {
  empty: ["", "The target's ledger records no recovery."],
  consistent: ["good", "The target is consistent."],
  uneven: ["warn", "The target's tables are at different points of the log."],
  partial: ["warn", "The target is partly written. Do not use it."],
  being_written: ["busy", "The target is being written. Do not use it yet."],
};

/** `which` has one field of a GetTarget. @type {(which: Fields, signal?: AbortSignal) => Promise<Look>} */
export const lookAt = (which, signal) => call("GetTarget", which, signal).catch((error) => error);

/** @type {(which: Fields, signal: AbortSignal, show: (look: Look) => void) => Promise<void>} */
export async function watchTarget(which, signal, show) {
  for (let isFirst = true; !signal.aborted; await sleep(LOOK_EVERY_MS), isFirst = false) {
    const look = (isFirst || !document.hidden) && (await lookAt(which, signal));
    if (look && !signal.aborted) show(look);
  }
}

/** @param {Look} [look] @returns {Child} */
export function targetBadge(look) {
  if (!look || look instanceof Error) return h("small", {}, look ? "Cannot be asked" : "Asking…");
  return [badge(look.state === "empty" ? "no recovery" : look.state), look.seal && [" ", badge("sealed")]];
}

/** @param {Writer} writer @returns {Child} */
function describe({ state, holder, job_id, tables, reached, skipped_transactions: skips }) {
  const who = job_id ? h("a", { href: `#/jobs/${job_id}` }, job_id) : holder;
  const what = { partial: "has left", being_written: "is writing" }[state] ?? "has brought";
  const where = reached ? ` to ${point(reached)}` : state === "partial" ? " unfinished" : "";
  const omits = skips ? ` It has left out ${counted(skips, "transaction")}, as any job does that continues it.` : "";
  return [who, ` ${what} ${counted(tables, "table")}${where}.${omits}`];
}

/** @param {Look} look */
export function targetNotice(look) {
  if (look instanceof Error) return notice("warn", "The target cannot be asked for its state.", look.message);
  const [tone, title] = STATES[look.state] ?? ["", "The target's state is unknown."];
  const lines = look.writers.map(describe);
  return notice(tone, title, lines.length > 1 ? list(lines) : lines[0]);
}

/** @param {Seal} seal */
export const sealNotices = ({ sealed_by, seal_time, reason, unfinished_tables }) => [
  notice("", "The target is sealed.", `By ${sealed_by} at ${clock(seal_time)}. ${reason}`),
  unfinished_tables > 0 &&
    notice("bad", "Do not promote it.", `A job has left ${counted(unfinished_tables, "table")} unfinished.`),
];

/** The remedies that are calls on a job's target. `name` is the job's `target`.
 * @type {(signal: AbortSignal, job_id: string, name: string) => Offers["others"]} */
export const targetRemedies = (signal, job_id, name) => ({
  async GetTarget() {
    const [look, close] = [await lookAt({ job_id }, signal), h("button", { type: "submit" }, "Close")];
    ask(signal, `The state of ${targetName(name)}`, targetNotice(look), close, async () => {});
  },
  ClearLedger() {
    const [typed, go] = typedConfirmation(targetName(name), "Clear the ledger");
    const effect = h(
      "p",
      {},
      "The target forgets the progress of every job, and its seal. Its tables stay as they are.",
    );
    ask(signal, `Clear the ledger of ${targetName(name)}?`, [effect, typed], go, () => call("ClearLedger", { job_id }));
  },
});
