// The live page of one relay.

import { call, isAbsence, sleep } from "./api.js";
import { KEPT_SECONDS, chart } from "./chart.js";
import { fill, h, patch } from "./dom.js";
import { bytes, clock, count, counted, duration } from "./format.js";
import { problem } from "./problem.js";
import { operations } from "./relay-actions.js";
import { behind, gapsNote, lag, nothing, stageBadge } from "./relays.js";
import { actions, facts, failure, notice, table } from "./widgets.js";

/** @import {Child} from "./dom.js" */
/** @import {Context, Relay, RelayPosition, Time} from "./types.js" */

/** @param {string} text */
const code = (text) => text && h("code", {}, text);

/** @param {Time} time */
const moment = (time) => h("strong", { class: "whole" }, clock(time));

/** @type {(title: string, ...body: Child[]) => HTMLElement} */
const card = (title, ...body) => h("section", { class: "card stack tight" }, h("h2", {}, title), ...body);

/** @param {NonNullable<Relay["retry"]>} retry */
const nextAttempt = ({ attempts, next_attempt_time }) =>
  `After ${counted(attempts, "attempt")}, the next is at ${clock(next_attempt_time)}.`;

/** What needs attention although the relay is not paused by it. @param {Relay} relay */
function warnings({ retry, archive, pinned_by, obstacle }) {
  const jobs = pinned_by.flatMap((id, at) => [at > 0 && ", ", h("a", { href: `#/jobs/${id}` }, id)]);
  return [
    retry && notice("bad", "Nothing is being copied.", `${retry.reason}. `, nextAttempt(retry)),
    archive?.fault && notice("warn", "Uploads to the archive are failing.", archive.fault),
    obstacle && notice("warn", "The range starts after the oldest file:", `${obstacle}.`),
    jobs.length > 0 && notice("", "No file is removed while these jobs are unfinished:", jobs),
  ];
}

/** @param {Relay} relay */
function summary(relay) {
  const { recoverable_from: from, recoverable_until: until, archive, disk_capacity_bytes: disk } = relay;
  const range = from && until && ["From ", moment(from), " to ", moment(until)];
  return [
    facts(
      [
        ["Lag", lag(relay)],
        ["Archive's lag", archive ? behind(archive) : "No archive"],
        ["Binlogs held", bytes(relay.size_bytes)],
        ["Disk free", disk ? [bytes(relay.disk_available_bytes), h("small", {}, ` of ${bytes(disk)}`)] : "Unknown"],
      ],
      "figures",
    ),
    facts([["Recoverable", range ? [...range, gapsNote(relay)] : nothing(relay)]]),
  ];
}

/** @type {(position: RelayPosition | undefined) => [string, Child][]} */
const place = (position) => [
  ["Position", position ? code(`${position.file}:${position.offset}`) : "Unknown"],
  ["GTID set", position && code(position.gtid_set)],
];

/** @param {Relay} relay */
function sides(relay) {
  const { archive, keep, min_free } = relay;
  const limits = [keep && `for ${keep}`, min_free && `while ${min_free} is free`].filter(Boolean).join(", and ");
  return [
    card(
      "Source",
      facts([
        ["Connection", relay.connected ? "Connected" : "Not connected"],
        ...place(relay.source_position),
        ["Version", relay.source_version],
        ["If it purges early", relay.fill_gaps ? "A gap is recorded" : "The relay pauses"],
        ["Started", `${clock(relay.create_time)} by ${relay.declared ? "the daemon's settings" : relay.created_by}`],
        [
          "Labels",
          Object.entries(relay.labels)
            .map(([name, value]) => `${name}=${value}`)
            .join(", "),
        ],
      ]),
    ),
    card(
      "Copy",
      facts([
        ["Replica", code(relay.owner)],
        ["Sub-directory", code(relay.sub_directory)],
        ...place(relay.position),
        ["Directory", code(relay.dir)],
        ["Files are kept", limits || "until purged"],
        ["Archive", archive && [code(archive.storage), archive.keep && `, kept for ${archive.keep}`]],
      ]),
    ),
  ];
}

/** @param {Relay} relay */
function gapsCard({ gaps, gaps_total }) {
  const rows = gaps.map((gap) => [code(gap.sub_directory), gap.reason, code(gap.missing) || "No GTIDs tell"]);
  const shown = gaps_total > gaps.length ? ` These are the newest ${count(gaps.length)}.` : "";
  const note = h("p", { class: "muted" }, `A recovery stops at a gap.${shown}`);
  const heading = h("div", { class: "padded" }, h("h2", {}, "Gaps"), note);
  return h("section", { class: "card flush" }, heading, table(["Before", "Reason", "Missing"], rows));
}

/** @type {(context: Context, relay_id: string) => HTMLElement[]} */
export function relayPage(context, relay_id) {
  const { daemon, signal } = context;
  document.title = `${relay_id} · Redoubt`;
  const title = h("h1", {}, relay_id);
  const [stage, route, buttons] = [h("span", { role: "status" }), h("p", { class: "muted" }), actions()];
  const [said, fault, notes] = [
    h("div", { role: "status" }),
    h("div", { role: "status" }),
    h("div", { class: "stack" }),
  ];
  const [figures, gaps] = [h("section", { class: "card stack" }), h("div")];
  const [charts, columns] = [h("div", { class: "charts" }), h("div", { class: "columns cards" })];
  const body = h("div", { class: "stack", hidden: true }, said, fault, notes, figures, charts, columns, gaps);
  /** @type {{seconds: number, lags: (number | undefined)[]}[]} */
  let history = [];
  let [offered, operated] = ["", 0];

  /** @type {(title: string, at: number, least: number, spell: typeof bytes) => Child} */
  function trend(title, at, least, spell) {
    const samples = history.flatMap(({ seconds, lags }) => {
      const value = lags[at];
      return value === undefined ? [] : { seconds, value };
    });
    const top = least * 2 ** Math.ceil(Math.log2(Math.max(1, ...samples.map(({ value }) => value / least))));
    // An old value must not pass for the latest.
    const isKnown = samples.length > 1 && samples.at(-1)?.seconds === history.at(-1)?.seconds;
    return isKnown && h("section", { class: "card stack tight" }, chart(title, samples, top, spell, ""));
  }

  /** Controls are rebuilt only when what they offer changes, so that the keyboard keeps its place. @param {Relay} relay */
  function offer(relay) {
    const { stage, source, archive, keep, min_free, fill_gaps, error } = relay;
    const [isReadable, operates] = [!!relay.position && !relay.unreadable, daemon.role === "operator"];
    const now = JSON.stringify([
      stage,
      source,
      archive?.storage,
      archive?.keep,
      keep,
      min_free,
      fill_gaps,
      error,
      isReadable,
    ]);
    if (now === offered) return;
    offered = now;
    const hadFocus = buttons.contains(document.activeElement);
    const recover = h("a", { class: "button primary", href: `#/new/${relay.storage}` }, "Recover from it");
    const { controls, remedies } = operations(context, relay, (after, news) => {
      operated++;
      fill(said, news);
      show(after);
      // The dialog is about to close, and the button that opened it may be gone.
      setTimeout(() => document.activeElement === document.body && title.focus());
    });
    fill(buttons, operates && controls, operates && isReadable && recover);
    const heading = h("h2", {}, stage === "running" ? "An error has stopped the copying" : "An error paused the relay");
    const explained = error && problem(error, { others: operates ? remedies : {} }).element;
    fill(fault, explained && h("section", { class: "card stack ending failed" }, heading, explained));
    if (hadFocus) title.focus();
  }

  /** @param {Relay} relay */
  function show(relay) {
    if (signal.aborted) return;
    const seconds = performance.now() / 1000;
    const lags = [relay.lag_seconds, relay.lag_bytes, relay.archive?.lag_seconds];
    history = [...history.filter((old) => old.seconds > seconds - KEPT_SECONDS), { seconds, lags }];
    body.hidden = false;
    offer(relay);
    patch(stage, stageBadge(relay));
    patch(route, "Relay from ", code(relay.source), ", which jobs read as ", code(relay.storage));
    patch(notes, warnings(relay));
    patch(figures, summary(relay));
    patch(
      charts,
      trend("Lag in time", 0, 10, duration),
      trend("Lag in bytes", 1, 1024, bytes),
      trend("Archive's lag", 2, 10, duration),
    );
    patch(columns, sides(relay));
    patch(gaps, relay.gaps.length > 0 && gapsCard(relay));
  }

  // Asked for and not streamed: a relay has no end, and a browser has only six connections for all its tabs.
  (async () => {
    for (; !signal.aborted; await sleep(1000)) {
      const before = operated;
      try {
        const relay = await call("GetRelay", { relay_id }, signal);
        if (before === operated) show(relay);
      } catch (error) {
        if (!isAbsence(error)) continue;
        [stage, route, buttons].forEach((part) => fill(part));
        return fill(Object.assign(body, { hidden: false }), failure(error));
      }
    }
  })();
  return [
    h("div", { class: "heading" }, h("div", {}, h("div", { class: "title" }, title, stage), route), buttons),
    body,
  ];
}
