// The live page of one job, with the actions that its state and the caller's role allow.

import { call, isActive, isRecovery, isUndo, watch } from "./api.js";
import { History } from "./chart.js";
import { details } from "./details.js";
import { fill, h, patch } from "./dom.js";
import { moment, targetName, words } from "./format.js";
import { ask, form } from "./forms.js";
import { MOST_REPLICAS } from "./places.js";
import { answered, problem } from "./problem.js";
import { MODES, busiestTables, progress, rejoining, verdict } from "./progress.js";
import { shares } from "./shares.js";
import { sealNotices, targetNotice, targetRemedies, watchTarget } from "./target.js";
import { timeline } from "./timeline.js";
import { undoOutcome } from "./undo.js";
import { actions, badge, button, failure, field, input, notice, submitButton, typedConfirmation } from "./widgets.js";

/** @import {Child} from "./dom.js" */
/** @import {Look} from "./target.js" */
/** @import {Context, Fields, Job} from "./types.js" */

/** @type {Record<string, string>} */
const ENDINGS = {
  failed: "The job failed",
  cancelled: "The job was cancelled",
  interrupted: "The job was interrupted",
  needs_input: "The job needs your answer",
};

const TIMELINE_NOTE =
  "The line is the log's time. It fills as far as every table is written, so it may move only at the end.";

/** What a job says of its target stands only while the target's ledger agrees. @type {(job: Job, look?: Look) => Child} */
function targetState(job, look) {
  const hasWritten = isRecovery(job) && ["consistent", "partial"].includes(job.target_state);
  if (isActive(job) || job.mode === "drill" || isUndo(job)) return verdict(job);
  if (!look) return hasWritten ? notice("", "Asking the target for its state.") : verdict(job);
  if (!hasWritten) return [verdict(job), (look instanceof Error || look.state !== "empty") && targetNotice(look)];
  const then = `This job left it ${job.target_state === "partial" ? "partly written" : "consistent"} at the time.`;
  if (look instanceof Error) return [targetNotice(look), notice("", then)];
  const own = look.writers.find((writer) => writer.job_id === job.job_id);
  if (own?.state === job.target_state && look.state === own.state) return verdict(job);
  if (look.state === "empty") {
    const why = "The target has been restored since, or its ledger cleared, or the job ran without one.";
    return notice("warn", "The target's ledger does not know this job.", `${why} ${then}`);
  }
  const isIdle =
    job.state === "succeeded" &&
    job.mode === "apply" &&
    !job.rows_written &&
    !job.report?.ddls.some((ddl) => ddl.outcome === "applied");
  return [targetNotice(look), notice("", isIdle ? "This job found nothing to write." : then)];
}

/** @type {(context: Context, job: Job, act: (method: string, fields: Fields) => Promise<void>) => HTMLElement} */
function resumeForm({ daemon: { can_spread: canSpread, storages }, signal }, job, act) {
  const named = storages.some(({ name }) => name === job.storage) ? `/${job.storage}` : "";
  const others = {
    ...targetRemedies(signal, job.job_id, job.target),
    Inspect: () => (location.hash = `#/new${named}`),
  };
  const fault = job.error && job.state !== "cancelled" ? problem(job.error, { ticks: ["Resume"], others }) : undefined;
  const memory = input({ placeholder: "512MiB", "data-field": "memory_limit" });
  const rate = input({ type: "number", min: 0 });
  const replicas = input({ type: "number", min: 1, max: MOST_REPLICAS, "data-field": "replicas" });
  const limits = h(
    "details",
    {},
    h("summary", {}, "Change limits"),
    h(
      "div",
      { class: "columns" },
      field("Memory quota", memory),
      field("Rows a second, at most", rate, "0 lifts the limit."),
      canSpread && job.mode === "apply" && field("Replicas", replicas, "How many share the work."),
    ),
  );
  const rows = () => (rate.value ? rate.valueAsNumber : undefined);
  const submit = () => {
    const own = {
      memory_limit: memory.value.trim(),
      max_rows_per_second: rows(),
      replicas: replicas.valueAsNumber || undefined,
    };
    return act("Resume", answered(own, fault?.picked() ?? []));
  };
  return form(submit, fault?.element, limits, actions(submitButton("Resume")));
}

/** @type {(context: Context, job_id: string) => HTMLElement[]} */
export function jobPage({ daemon, signal }, job_id) {
  document.title = `${job_id} · Redoubt`;
  const operates = daemon.role === "operator";
  const title = h("h1", {}, job_id);
  const [state, route, buttons] = [h("span", { role: "status" }), h("p", { class: "muted" }), actions()];
  const status = () => h("div", { role: "status", class: "stack" });
  const [target, sealed, ending] = [status(), status(), h("div")];
  const [course, line, charts] = [h("div", { class: "stack" }), h("div"), h("div", { class: "charts" })];
  const holders = shares({ daemon, signal }, job_id);
  const [history, tabs, onward] = [new History(), details(job_id, signal, holders), h("div")];
  const body = h(
    "div",
    { class: "stack", hidden: true },
    target,
    sealed,
    onward,
    ending,
    h("section", { class: "card stack" }, course, line),
    charts,
    holders.element,
    tabs.element,
  );
  let stage = "";
  let watching = new AbortController();
  /** @type {Job | undefined} */
  let shown;
  /** @type {Look | undefined} */
  let look;
  let looking = new AbortController();

  /** What the target said before an action, or before the job moved on, is no answer to what it is now. */
  function askTarget() {
    looking.abort();
    [looking, look] = [new AbortController(), undefined];
    watchTarget({ job_id }, AbortSignal.any([signal, looking.signal]), (next) => {
      look = next;
      if (shown) show(shown);
    });
  }

  /** Starts afresh, so that no snapshot from before an action can arrive after its answer. */
  function follow() {
    watching.abort();
    watching = new AbortController();
    if (!signal.aborted)
      watch(job_id, watching.signal, show).catch((error) =>
        fill(Object.assign(body, { hidden: false }), failure(error)),
      );
  }

  /** @type {(method: string, fields?: Fields) => Promise<void>} */
  async function act(method, fields) {
    const job = await call(method, { ...fields, job_id });
    follow();
    show(job);
  }

  /** @param {Job} job */
  function cancel(job) {
    const effect = isRecovery(job) ? "What it has written stays, so the target may be left partly written. " : "";
    const warning = h("p", {}, `${effect}The job can be resumed later.`);
    ask(signal, `Cancel ${job_id}?`, warning, submitButton("Cancel the job", "danger"), () => act("Cancel"));
  }

  /** @param {Job} job */
  function seal(job) {
    const reason = input({ maxlength: 80 });
    const [typed, go] = typedConfirmation(targetName(job.target), "Seal the target");
    const effect = h(
      "p",
      {},
      "A seal stops every Redoubt job on this target and refuses later ones. It does not stop TiCDC or replication.",
    );
    ask(signal, `Seal ${targetName(job.target)}?`, [effect, field("Reason", reason), typed], go, async () => {
      await call("Seal", { job_id, reason: reason.value });
      askTarget();
      show(shown ?? job);
    });
  }

  /** Controls are rebuilt only when the job changes state, so that what is being typed stays. @param {Job} job */
  function offerActions(job) {
    const hadFocus = [buttons, ending].some((part) => part.contains(document.activeElement));
    const recovered = job.state === "succeeded" && isRecovery(job);
    const cancels = isActive(job) && button("Cancel job", () => cancel(job));
    const seals = recovered && button("Seal target", () => seal(job));
    fill(buttons, operates && [cancels, seals]);
    const heading = ENDINGS[job.state];
    const content =
      heading && (operates ? resumeForm({ daemon, signal }, job, act) : job.error && problem(job.error).element);
    fill(ending, heading && h("section", { class: `card stack ending ${job.state}` }, h("h2", {}, heading), content));
    if (hadFocus) title.focus();
  }

  /** @param {Job} job */
  function show(job) {
    if (signal.aborted) return;
    shown = job;
    body.hidden = false;
    document.title = `${words(job.state)} · ${job_id} · Redoubt`;
    const now = isActive(job) ? "active" : `${job.state} ${job.attempts}`;
    if (now !== stage) offerActions(job);
    if (now !== stage && !isActive(job) && job.target && !isUndo(job)) askTarget();
    if (isActive(job)) looking.abort();
    stage = now;
    history.record(job);
    holders.show(job);
    tabs.show(job);
    patch(state, badge(job.state));
    const places = job.source ? [job.source, job.storage] : [job.storage, job.target];
    const [from, to, owner] = [...places, job.owner].map((name) => h("code", {}, name));
    const isOwned = job.state === "running" && job.owner;
    patch(route, `${MODES[job.mode] ?? "Job"} from `, from, " to ", to, isOwned && [", owned by ", owner]);
    const lastSeal = look instanceof Error ? job.seal : look?.seal;
    patch(target, targetState(job, look));
    patch(sealed, lastSeal && !isActive(job) && sealNotices(lastSeal));
    patch(course, progress(job));
    const { range, stop, checkpoint } = job;
    const [ends, done] = [range?.checkpoint.file ? ["Start", "Stop"] : undefined, checkpoint ?? {}];
    const drawn = range?.checkpoint.time && stop && timeline(range, tabs.ddls(), moment(stop), moment(done), ends);
    const fills = isRecovery(job) && job.state === "running";
    patch(line, drawn, drawn && fills && h("small", {}, TIMELINE_NOTE));
    // A later job may have taken the target elsewhere.
    const writers = look instanceof Error ? [] : (look?.writers ?? []);
    const { file, offset } = job.report?.reached ?? {};
    const isThere = writers.some(({ reached }) => reached?.file === file && reached?.offset === offset);
    patch(onward, (isThere || !writers.length) && rejoining(job), undoOutcome(job));
    const isCharted = job.state === "running" && history.samples.length > 1;
    const cards = isCharted ? [history.throughput(), history.memory(job.quota_limit_bytes)] : [];
    const busiest = isCharted && isRecovery(job) ? [busiestTables(job)] : [];
    patch(
      charts,
      [...cards, ...busiest].map((card) => h("section", { class: "card stack tight" }, ...card)),
    );
  }

  signal.addEventListener("abort", () => watching.abort());
  follow();
  return [
    h("div", { class: "heading" }, h("div", {}, h("div", { class: "title" }, title, state), route), buttons),
    body,
  ];
}
