// Says whether each protected server could be recovered now.

import { call, sleep } from "./api.js";
import { h, patch } from "./dom.js";
import { bytes, clock, duration } from "./format.js";
import { badge, facts, list, notice } from "./widgets.js";

/** @import {Child} from "./dom.js" */
/** @import {Context, Readiness} from "./types.js" */

/** @param {Readiness} server @returns {Child} */
function lastTrial({ last_trial: trial }) {
  if (!trial) return "Never";
  if (trial.error)
    return [h("span", { class: "ink bad" }, `Failed ${clock(trial.end_time)}`), h("small", {}, trial.error.cause)];
  return [`Passed ${clock(trial.end_time)}`, h("small", {}, ` in ${duration(trial.seconds)}`)];
}

/** @param {Readiness} server */
export const readinessBadge = ({ check_time, ready }) =>
  badge(!check_time ? "checking" : ready ? "ready" : "not_ready");

/** @param {Readiness} server @returns {Child} */
export function readiness(server) {
  const { problem, recoverable_from: from, recoverable_until: until, newest_backup: backup } = server;
  const { loss_seconds: loss, expected_seconds: expected } = server;
  const basis = server.measured ? ", scaled from the last drill" : ", a guess from the sizes";
  const taken = backup?.position?.time;
  return [
    problem &&
      notice("bad", "A recovery would fail.", problem.cause, problem.next_step && ` Next step: ${problem.next_step}`),
    facts([
      ["Recoverable", from && until && `${clock(from)} to ${clock(until)}`],
      ["Would be lost now", loss !== undefined && `At most ${duration(Math.ceil(loss) || 1)}`],
      ["Newest backup", backup && taken && `${clock(taken)}, ${bytes(backup.size_bytes)}`],
      [server.redo ? "Last dry run" : "Last drill", server.check_time && lastTrial(server)],
      ["Time to restore", expected !== undefined && [`About ${duration(Math.ceil(expected))}`, h("small", {}, basis)]],
      ["Checked", server.check_time && clock(server.check_time)],
    ]),
    server.warnings.length > 0 && notice("warn", "Warning:", list(server.warnings)),
  ];
}

/** @param {Readiness} server */
function card(server) {
  const href = `#/${server.redo ? "new" : "backups"}/${server.storage}`;
  return h(
    "section",
    { class: "card stack tight", "aria-label": `Readiness of ${server.name}` },
    h("div", { class: "title" }, h("h2", {}, h("a", { href }, server.name)), readinessBadge(server)),
    readiness(server),
  );
}

/** Hidden if the settings protect no server. @param {Context} context */
export function readinessCards({ signal }) {
  const cards = h("div", { class: "stack", hidden: true });
  const refresh = async () => {
    /** @type {{servers: Readiness[]}} */
    const { servers } = await call("GetReadiness", {}, signal);
    cards.hidden = !servers.length;
    patch(cards, servers.map(card));
  };
  (async () => {
    // The banner tells of an outage.
    for (; !signal.aborted; await sleep(2000)) await refresh().catch(() => {});
  })();
  return cards;
}
