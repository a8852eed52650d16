// The guided start: storage and target, stop point, dry run, confirmation. Only the last step writes to the target,
// and it sends the request that the dry run checked.

import { call, fieldError, isActive, problemOf, watch } from "./api.js";
import { binlogPoints } from "./binlog.js";
import { remarks } from "./details.js";
import { fill, h, patch } from "./dom.js";
import { forgetDraft, isHarmless, recall, remember } from "./draft.js";
import { targetName, withoutLogin, withoutSecrets } from "./format.js";
import { form } from "./forms.js";
import { places } from "./places.js";
import { START, STOP, answered, problem } from "./problem.js";
import { progress, verdict } from "./progress.js";
import { stopPoint } from "./stop.js";
import { inWords, summary } from "./summary.js";
import { lookAt, sealNotices, targetNotice, targetRemedies, watchTarget } from "./target.js";
import {
  actions,
  button,
  choice,
  failure,
  field,
  input,
  list,
  notice,
  submitButton,
  typedConfirmation,
} from "./widgets.js";

/** @import {Plan} from "./summary.js" */
/** @import {Answer, Context, Fields, Job} from "./types.js" */

const STEPS = ["Storage and target", "Stop point", "Dry run", "Confirm"];

/** @param {string} prefix */
function newJobId(prefix) {
  const time = new Date()
    .toISOString()
    .replace(/[-:]|\..*/g, "")
    .replace("T", "-");
  return `${prefix}-${time}-${Math.random().toString(36).slice(2, 6)}`;
}

/** @param {Fields} request */
const targetOf = ({ target, sink_uri }) => target || targetName(sink_uri);

/** @param {Fields} request */
const route = (request) =>
  h(
    "p",
    { class: "muted" },
    "From ",
    h("code", {}, withoutSecrets(request.storage)),
    " to ",
    h("code", {}, targetOf(request)),
  );

/** Answers are about one log and one target, and would replace rules or a zone that were typed later.
 * @param {Fields} request */
function answersKey(request) {
  const { storage, changefeed, filter, time_zone } = request;
  return `answers ${[withoutSecrets(storage), changefeed, targetOf(request), time_zone, ...filter.map(withoutLogin)]}`;
}

/** @type {(request: Fields, answers: Answer[]) => void} */
const keepAnswers = (request, answers) =>
  remember(
    answersKey(request),
    answers.filter(({ text }) => isHarmless(text)),
  );

/** The answers to earlier dry runs, which can be taken back. One about the start or the stop is taken back once `changed`
 * names that pair.
 * @param {Fields} base */
function earlierAnswers(base) {
  /** @type {Answer[]} */
  const earlier = recall(answersKey(base)) ?? [];
  /** @type {HTMLInputElement[]} */
  const boxes = earlier.map(() => h("input", { type: "checkbox", checked: true, onchange: () => save() }));
  const ticked = () => earlier.filter((_, at) => boxes[at].checked);
  const save = () => keepAnswers(base, ticked());
  const options = earlier.map((answer, at) => choice(boxes[at], inWords(answer)));
  return {
    element:
      earlier.length > 0 && h("fieldset", { class: "stack tight" }, h("legend", {}, "Your answers so far"), options),
    ticked,
    /** @param {string[]} pair */
    changed(pair) {
      earlier.forEach(({ fields }, at) => (boxes[at].checked &&= !pair.some((name) => fields[name])));
      save();
    },
  };
}

/** @param {Context} context */
export function startPage({ daemon, signal }) {
  document.title = "New recovery · Redoubt";
  const heading = h("div", { class: "heading" }, h("h1", {}, "New recovery"));
  if (daemon.role !== "operator")
    return [heading, notice("", "Only an operator can start a job.", "Your token has the viewer role.")];

  const [steps, card] = [h("ol", { class: "steps", "aria-label": "Steps" }), h("section", { class: "card stack" })];
  const where = places(daemon, signal);
  let step = new AbortController();
  signal.addEventListener("abort", () => step.abort());
  const startOver = () => {
    forgetDraft();
    location.reload();
  };

  /** Returns a signal that fires when the step is left.
   * @type {(at: number, title: string, content: HTMLElement) => AbortSignal} */
  function enter(at, title, content) {
    step.abort();
    step = new AbortController();
    if (signal.aborted) step.abort();
    const state = (/** @type {number} */ other) => (other < at ? "done" : other === at && "current");
    patch(
      steps,
      STEPS.map((name, other) => h("li", { class: state(other), "aria-current": other === at && "step" }, name)),
    );
    const caption = h("h2", { tabindex: -1 }, title);
    fill(card, caption, content);
    caption.focus();
    return step.signal;
  }

  function choosePlaces() {
    /** @param {Answer[]} answers */
    const submit = async (answers) => {
      answers.forEach(({ fields }) => where.take(fields));
      const request = where.request();
      const { storage, changefeed, target, sink_uri } = request;
      if (!target && !sink_uri) throw new Error("There is no target to choose.");
      await call("StartApply", { ...request, validate_only: true }, step.signal);
      const log = { storage, changefeed };
      const [meta, look] = await Promise.all([
        call("ReadMeta", log, step.signal),
        lookAt({ target, sink_uri }, step.signal),
      ]);
      // What has a remedy is asked by the dry run.
      if (look instanceof Error && !problemOf(look)?.remedies.length) throw fieldError("sink_uri", look.message);
      chooseStop(request, () => {
        const [scope, earlier] = [`${withoutSecrets(storage)} ${changefeed}`, earlierAnswers(request)];
        const choices = {
          scope,
          target: targetOf(request),
          onstop: () => earlier.changed(STOP),
          onstart: () => earlier.changed(START),
        };
        const isBinlog = meta.format === "binlog";
        return {
          earlier,
          stop: isBinlog ? binlogPoints(log, meta, request.filter, choices) : stopPoint(log, meta, choices),
        };
      });
    };
    const buttons = actions(submitButton("Read the log"), button("Start over", startOver, "quiet"));
    enter(0, "Which log, and where to?", form(submit, where.elements, buttons));
  }

  /** `build` makes the step's controls, with the choices that have been kept.
   * @type {(base: Fields, build: () => {earlier: ReturnType<typeof earlierAnswers>,
   *   stop: ReturnType<typeof stopPoint | typeof binlogPoints>}) => void} */
  function chooseStop(base, build) {
    const [{ earlier, stop }, back] = [build(), () => chooseStop(base, build)];
    const skip = submitButton("Skip the dry run", "quiet");
    /** @type {Element | null} */
    let pressed = null;
    const submit = async () => {
      const chosen = { ...base, ...stop.fields() };
      /** @type {(answers: Answer[]) => Plan} */
      const plan = (answers) => ({ request: answered(chosen, answers), answers, describe: stop.describe });
      if (pressed !== skip) return dryRun(plan, earlier.ticked(), back);
      await call("StartApply", { ...plan(earlier.ticked()).request, validate_only: true }, step.signal);
      confirm(plan(earlier.ticked()), back);
    };
    const buttons = actions(button("Back", choosePlaces), submitButton("Start the dry run"), skip);
    const content = form(submit, route(base), stop.elements, earlier.element, buttons);
    content.addEventListener("submit", (event) => (pressed = event.submitter), { capture: true });
    stop.inspect(enter(1, "Where should the recovery stop?", content));
  }

  /** @type {(plan: (answers: Answer[]) => Plan, answers: Answer[], back: () => void) => Promise<void>} */
  async function dryRun(plan, answers, back) {
    const [job_id, { request }] = [newJobId("dry-run"), plan(answers)];
    await call("StartApply", { ...request, job_id, dry_run: true, verify: false }, step.signal);
    keepAnswers(plan([]).request, answers);
    const [course, result] = [
      h("div", { class: "stack" }),
      h("div", { class: "stack" }, actions(button("Back", back))),
    ];
    const said = h("div", { role: "status" });
    const content = h("div", { class: "stack" }, route(request), course, said, result);
    const left = enter(2, "Checking the log against the target", content);
    let ended = "";
    // A dry run that nobody waits for would hold memory that the recovery needs.
    left.addEventListener("abort", () => ended || call("Cancel", { job_id }).catch(() => {}));
    watch(job_id, left, (job) => {
      patch(course, progress(job));
      if (isActive(job) || ended === job.state) return;
      ended = job.state;
      const link = h("a", { href: `#/jobs/${job_id}`, target: "_blank", rel: "opener" }, "Open the dry run's report");
      if (job.error) {
        const others = { ...targetRemedies(left, job_id, job.target), Inspect: back };
        const fault = problem(job.error, { ticks: ["Resume"], others });
        const again = () => dryRun(plan, [...answers, ...fault.picked()], back);
        fill(said, notice("bad", "The dry run did not pass.", "Nothing was written."));
        fill(result, form(again, fault.element, actions(button("Back", back), submitButton("Run it again"), link)));
      } else {
        const notes = remarks(job, job.report).map(([title, lines]) => notice("warn", title, list(lines)));
        const next = button("Continue", () => confirm(plan(answers), back, job), "primary");
        fill(said, verdict(job));
        fill(result, notes, actions(button("Back", back), next, link));
      }
    }).catch((error) => fill(said, failure(error)));
  }

  /** @type {(plan: Plan, back: () => void, checked?: Job) => void} */
  function confirm(plan, back, checked) {
    const [{ request }, name] = [plan, targetOf(plan.request)];
    const [typed, go] = typedConfirmation(name, "Start the recovery");
    // The id stays the same when the button is pressed again, so a lost answer cannot start a second job.
    const id = input({ required: true, value: newJobId("recovery"), "data-field": "job_id" });
    /** The ids that may have started a job from this step, though no answer said so. @type {Set<string>} */
    const unanswered = new Set();
    const submit = async () => {
      const job_id = id.value.trim();
      const job = await call("StartApply", { ...request, job_id }).catch((error) => {
        if (!problemOf(error)) unanswered.add(job_id);
        throw error;
      });
      if (job.already_existed && !unanswered.has(job_id))
        throw fieldError("job_id", "That id is taken by an earlier job, so nothing was started. Choose another.");
      forgetDraft();
      location.hash = `#/jobs/${job.job_id}`;
    };
    const warning = notice(
      "warn",
      `This writes to ${name}.`,
      `Stop ${request.skip_gtids ? "replication into it" : "the changefeed"} and every other writer first. `,
      "The target cannot be used until the job has succeeded.",
    );
    const warnings =
      checked?.report?.warnings.length && notice("warn", "The dry run warned:", list(checked.report.warnings));
    const [now, fields] = [h("div", { class: "stack" }), h("div", { class: "columns" }, field("Job id", id), typed)];
    const buttons = actions(button("Back", back), go);
    const content = form(submit, summary(plan, daemon, checked), now, warnings || false, warning, fields, buttons);
    const { target, sink_uri, until } = request;
    watchTarget({ target, sink_uri }, enter(3, "Start the recovery?", content), (look) => {
      const { state, seal, writers = [] } = look instanceof Error ? {} : look;
      const goesBack = until?.tso && writers.some(({ reached }) => reached && reached.tso > BigInt(until.tso));
      const undoing = goesBack && notice("bad", "This takes the target back.", "Its later changes are undone.");
      patch(now, state !== "empty" && targetNotice(look), seal && sealNotices(seal), undoing || false);
    });
  }

  choosePlaces();
  return [heading, steps, card];
}
