// Draws a log's range as a line, with its DDLs and the stop point.

import { h, svg } from "./dom.js";
import { counted, tsoTime } from "./format.js";

/** @import {Ddl, Range} from "./types.js" */

/** DDLs that are closer than a step share one mark. */
const STEPS = 200;

/** From 0 at the checkpoint to 1 at the end. @type {(range: Range, tso: bigint) => number} */
export function place({ checkpoint, resolved }, tso) {
  const span = Number(resolved.tso - checkpoint.tso);
  return span > 0 ? Math.max(0, Math.min(1, Number(tso - checkpoint.tso) / span)) : 1;
}

/** The line is filled up to `filled`. @type {(range: Range, ddls: Ddl[], stop: bigint, filled: bigint) => Element[]} */
export function timeline(range, ddls, stop, filled) {
  /** @param {bigint} tso */
  const x = (tso) => `${(place(range, tso) * 100).toFixed(2)}%`;
  const marks = new Map(ddls.map((ddl) => [Math.round(place(range, ddl.position.tso) * STEPS), ddl]));
  const mark = (/** @type {Ddl} */ { position: { tso }, sql }) =>
    svg(
      "circle",
      { class: tso > stop ? "ddl later" : "ddl", cx: x(tso), cy: 7, r: 4.5 },
      svg("title", {}, `${tsoTime(tso)}\n${sql.slice(0, 300)}`),
    );
  /** @type {(name: string, tso: bigint) => HTMLElement} */
  const end = (name, tso) => h("small", {}, h("strong", {}, name), h("span", {}, tsoTime(tso)));
  return [
    svg(
      "svg",
      {
        class: "timeline",
        role: "img",
        "aria-label": `Timeline with ${counted(ddls.length, "DDL")}, stopping at ${tsoTime(stop)}`,
      },
      svg("rect", { class: "track", y: 18, width: "100%", height: 8, rx: 4 }),
      svg("rect", { class: "filled", y: 18, width: x(filled), height: 8, rx: 4 }),
      [...marks.values()].map(mark),
      svg("line", { class: "stop", x1: x(stop), x2: x(stop), y1: 13, y2: 31 }),
    ),
    h(
      "div",
      { class: "spread ends" },
      end("Checkpoint", range.checkpoint.tso),
      ddls.length > 0 && h("small", { class: "legend" }, "Dots are DDLs"),
      end("End of the log", range.resolved.tso),
    ),
  ];
}
