// The first page: the readiness of the protected servers, and the list of jobs.

import { call, isActive, sleep } from "./api.js";
import { h } from "./dom.js";
import { clock, duration, targetName, words } from "./format.js";
import { empty, pager } from "./pager.js";
import { MODES, activity, elapsed, fraction } from "./progress.js";
import { readinessCards } from "./readiness.js";
import { lookAt, targetBadge } from "./target.js";
import { badge, bar, table } from "./widgets.js";

/** @import {Look} from "./target.js" */
/** @import {Context, Job} from "./types.js" */

const SELECTION_KEY = "redoubt.jobs";
const LOOK_EVERY_MS = 5000;

/** @type {Record<string, string[]>} */
const SELECTIONS = {
  "All jobs": [],
  "Queued or running": ["queued", "running"],
  "Needing attention": ["failed", "needs_input", "interrupted"],
  Succeeded: ["succeeded"],
  Cancelled: ["cancelled"],
};

/** @param {Job} job @param {Look} [look] */
function row(job, look) {
  const took = elapsed(job);
  const detail = job.state === "cancelled" ? "" : words(job.error?.code.toLowerCase() ?? "");
  const owner = job.state === "running" && job.owner && ` on ${job.owner}`;
  return [
    [h("a", { href: `#/jobs/${job.job_id}`, class: "id" }, job.job_id), h("small", {}, MODES[job.mode], owner)],
    [
      badge(job.state),
      h("small", {}, isActive(job) ? activity(job) : detail),
      job.state === "running" && bar("Progress", fraction(job)),
    ],
    [job.source ? job.storage : targetName(job.target), h("small", {}, `from ${job.source || job.storage}`)],
    job.target && targetBadge(look),
    [clock(job.create_time), h("small", {}, `by ${job.created_by}`)],
    took === undefined ? "" : duration(took),
  ];
}

/** @param {Context} context */
export function jobsPage({ daemon, signal }) {
  document.title = "Jobs · Redoubt";
  const selection = h(
    "select",
    { "aria-label": "Show" },
    Object.keys(SELECTIONS).map((name) =>
      h("option", { selected: name === sessionStorage.getItem(SELECTION_KEY) }, name),
    ),
  );
  selection.addEventListener("input", () => sessionStorage.setItem(SELECTION_KEY, selection.value));
  /** By target. @type {Map<string, Look>} */
  const looks = new Map();
  /** @type {Job[]} */
  let shown = [];
  const jobs = pager(selection, async (name, page_token) => {
    const states = SELECTIONS[name];
    // A dry run that has failed has harmed nothing, and is seldom taken up again.
    const modes =
      name === "Needing attention"
        ? Object.keys(MODES).filter((mode) => mode !== "dry_run" && mode !== "undo_preview")
        : [];
    /** @type {{jobs: Job[], next_page_token: string}} */
    const page = await call("ListJobs", { states, modes, page_token, page_size: 25 }, signal);
    const rows = (shown = page.jobs).map((job) => row(job, looks.get(job.target)));
    const content = page.jobs.length
      ? table(["Job", "State", "Target", "Target now", "Created", "#Time"], rows)
      : empty(
          states.length
            ? "No job is in such a state."
            : "No jobs yet. A recovery appears here as soon as it is started.",
        );
    return { content, length: page.jobs.length, next: page.next_page_token };
  });
  (async () => {
    for (; !signal.aborted; await sleep(1500)) await jobs.refresh();
  })();
  // One target after another, since a browser has few connections and a target may not answer.
  (async () => {
    for (; !signal.aborted; await sleep(looks.size ? LOOK_EVERY_MS : 200)) {
      const newest = new Map(shown.toReversed().flatMap((job) => (job.target ? [[job.target, job.job_id]] : [])));
      for (const [target, job_id] of document.hidden ? [] : newest) looks.set(target, await lookAt({ job_id }, signal));
    }
  })();
  const start = daemon.role === "operator" && h("a", { class: "button primary", href: "#/new" }, "New recovery");
  return [
    h("div", { class: "heading" }, h("h1", {}, "Jobs"), start),
    h(
      "div",
      { class: "stack" },
      readinessCards({ daemon, signal }),
      h("section", { class: "card flush" }, jobs.element),
    ),
  ];
}
