// Charts what this page has seen, such as a job's throughput and memory.

import { h, svg } from "./dom.js";
import { bytes, compact, duration } from "./format.js";

/** @import {Job} from "./types.js" */
/** @typedef {{seconds: number, attempt: number, phase: string, applied: number, rate: number, memory: number}} Sample */

export const KEPT_SECONDS = 600;
const GAP_SECONDS = 0.4;
/** Rows are counted batch by batch, so a shorter window would chart the batches. */
const WINDOW_SECONDS = 4;

export class History {
  /** @type {Sample[]} */
  samples = [];

  /** @param {Job} job */
  record(job) {
    const seconds = performance.now() / 1000;
    if (job.state !== "running" || seconds - (this.samples.at(-1)?.seconds ?? -Infinity) < GAP_SECONDS) return;
    // The daemon's rate is the mean of the whole phase, which would hide a stall.
    const { attempts: attempt, phase } = job;
    this.samples = this.samples.filter((old) => old.seconds > seconds - KEPT_SECONDS && old.attempt === attempt);
    const base = this.samples.find((old) => old.phase === "writing" && old.seconds > seconds - WINDOW_SECONDS);
    const written = base ? Math.max(job.applied_rows - base.applied, 0) / (seconds - base.seconds) : 0;
    // Reading is many times faster than writing, and would flatten it.
    const rate = phase === "writing" ? written : job.mode === "apply" ? 0 : job.rows_per_second;
    this.samples.push({ seconds, attempt, phase, applied: job.applied_rows, rate, memory: job.quota_used_bytes });
  }

  throughput() {
    const highest = Math.max(1, ...this.samples.map((sample) => sample.rate));
    const step = Math.max(10, 10 ** Math.floor(Math.log10(highest)) / 2);
    return chart("Throughput", this.#series("rate"), Math.ceil((highest * 1.1) / step) * step, compact, " changes/s");
  }

  /** @param {number} quota */
  memory(quota) {
    return chart("Memory", this.#series("memory"), Math.max(quota, 1), bytes, ` of ${bytes(quota)} in use now`);
  }

  /** @param {"rate" | "memory"} measure */
  #series(measure) {
    return this.samples.map((sample) => ({ seconds: sample.seconds, value: sample[measure] }));
  }
}

/** @param {string} title @param {{seconds: number, value: number}[]} samples @param {number} top
 * @param {(value: number) => string} spell @param {string} unit */
export function chart(title, samples, top, spell, unit) {
  const [first, last] = [samples[0], samples[samples.length - 1]];
  const span = Math.max(last.seconds - first.seconds, 1);
  const points = samples.map((sample) => {
    const [x, y] = [(sample.seconds - first.seconds) / span, 1 - Math.min(sample.value / top, 1)];
    return `${(x * 100).toFixed(2)},${(y * 100).toFixed(2)}`;
  });
  const highest = spell(Math.max(...samples.map((sample) => sample.value)));
  const label = `${title} over the last ${duration(span)}, at most ${highest}`;
  return [
    h(
      "div",
      { class: "spread" },
      h("h2", {}, title),
      h("p", {}, h("strong", {}, spell(last.value)), h("span", { class: "muted" }, unit)),
    ),
    h(
      "div",
      { class: "chart" },
      h(
        "div",
        { class: "scale" },
        [top, top / 2, 0].map((value) => h("small", {}, spell(value))),
      ),
      svg(
        "svg",
        { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": label },
        svg("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" }),
        svg("path", { class: "area", d: `M0,100 ${points.join(" ")}V100Z` }),
        svg("polyline", { points: points.join(" ") }),
      ),
      h("div", { class: "spread" }, h("small", {}, `−${duration(Math.round(span))}`), h("small", {}, "latest")),
    ),
  ];
}
