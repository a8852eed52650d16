// The list of relays, and the form that starts one.

import { call, sleep } from "./api.js";
import { h, patch } from "./dom.js";
import { bytes, clock, counted, duration, targetName, words } from "./format.js";
import { form } from "./forms.js";
import { empty } from "./pager.js";
import { picker, withPassword } from "./places.js";
import { actions, badge, choice, failure, field, input, notice, submitButton, table } from "./widgets.js";

/** @import {Context, Daemon, Fields, Relay} from "./types.js" */

/** A relay that is meant to copy and does not is a fault, whatever its stage. @param {Relay} relay */
export function stageBadge({ stage, health }) {
  if (health !== "failing") return badge(health === "connecting" ? health : stage);
  return stage === "paused" ? h("span", { class: "badge bad" }, "Paused by an error") : badge("not_copying");
}

/** @type {(lag: {lag_bytes?: number, lag_seconds?: number}) => string} */
export function behind({ lag_bytes, lag_seconds }) {
  const known = [lag_seconds !== undefined && duration(lag_seconds), lag_bytes !== undefined && bytes(lag_bytes)];
  return known.filter(Boolean).join(" · ") || "Unknown";
}

/** @param {Relay} relay */
export const lag = (relay) => (relay.caught_up ? "Caught up" : behind(relay));

/** In place of a recoverable range. @param {Relay} relay */
export const nothing = ({ unreadable }) => (unreadable ? `Nothing: ${unreadable}` : "Nothing yet");

/** Follows a recoverable range, which begins after the last gap. @param {Relay} relay */
export const gapsNote = ({ gaps_total }) =>
  gaps_total > 0 && h("span", { class: "ink warn" }, `, after ${counted(gaps_total, "gap")}`);

/** @type {(daemon: Daemon) => {element: HTMLElement, request: () => Fields}} */
export function sourcePicker(daemon) {
  const uri = input({ required: true, placeholder: "mysql://user@host:3306/", "data-field": "source_uri" });
  const password = input({ type: "password", autocomplete: "new-password" });
  const entry = h("fieldset", { class: "stack tight" }, field("Source URI", uri), field("Password", password));
  const { element, name } = picker("Source", daemon.sources, daemon.allow_uris ? entry : undefined);
  const request = () => (name() ? { source: name() } : { source_uri: withPassword(uri.value.trim(), password.value) });
  return { element, request };
}

/** @type {(legend: string, chosen?: string) => {element: HTMLElement, request: () => Fields}} */
export function startPicker(legend, chosen) {
  /** @type {Record<string, string>} */
  const kinds = {
    oldest: "The source's oldest file",
    current: "The source's current file",
    start_file: "A file that I name",
    start_gtids: "After a GTID set",
  };
  const value = input({ "data-field": "start_file start_gtids" });
  const entry = field("File or GTID set", value);
  /** @type {() => boolean} */
  const onchange = () => (entry.hidden = !(value.required = kind.value.startsWith("start_")));
  const options = Object.entries(kinds).map(([value, text]) =>
    h("option", { value, selected: value === chosen }, text),
  );
  const kind = h("select", { onchange }, options);
  onchange();
  return {
    element: h("div", { class: "stack tight" }, field(legend, kind), entry),
    request: () => (entry.hidden ? { start: kind.value } : { [kind.value]: value.value.trim() }),
  };
}

/** @param {Relay} relay */
function row(relay) {
  const { error, archive, recoverable_from: from, recoverable_until: until } = relay;
  return [
    [
      h("a", { href: `#/relays/${relay.relay_id}` }, relay.relay_id),
      h("small", {}, `from ${targetName(relay.source)}`, relay.owner && ` on ${relay.owner}`),
    ],
    [
      stageBadge(relay),
      h("small", {}, error ? words(error.code.toLowerCase()) : relay.retry && "The source is out of reach"),
    ],
    lag(relay),
    from && until ? [clock(until), h("small", {}, `back to ${clock(from)}`, gapsNote(relay))] : nothing(relay),
    archive ? [archive.storage, h("small", {}, archive.fault ? "Uploads are failing" : behind(archive))] : "None",
    bytes(relay.size_bytes),
  ];
}

/** @param {Context} context */
export function relaysPage({ daemon, signal }) {
  document.title = "Relays · Redoubt";
  const content = h("section", { class: "card flush" });
  const refresh = async () => {
    /** @type {{relays: Relay[]}} */
    const { relays } = await call("ListRelays", {}, signal);
    const none = empty("No relays yet. A relay copies a live server's binlogs, so that they outlive it.");
    patch(
      content,
      relays.length ? table(["Relay", "Stage", "Lag", "Recoverable", "Archive", "#Size"], relays.map(row)) : none,
    );
  };
  (async () => {
    // A list that is shown stays through an outage.
    for (; !signal.aborted; await sleep(1500))
      await refresh().catch((error) => content.hasChildNodes() || patch(content, failure(error)));
  })();
  const start = daemon.role === "operator" && h("a", { class: "button primary", href: "#/new-relay" }, "New relay");
  return [h("div", { class: "heading" }, h("h1", {}, "Relays"), start), content];
}

/** @param {Context} context */
export function newRelayPage({ daemon }) {
  document.title = "New relay · Redoubt";
  const heading = h("div", { class: "heading" }, h("h1", {}, "New relay"));
  if (daemon.role !== "operator")
    return [heading, notice("", "Only an operator can start a relay.", "Your token has the viewer role.")];

  const [source, start] = [sourcePicker(daemon), startPicker("Begin at")];
  const names = daemon.storages.map(({ name }) => name).filter((name) => !name.includes(":"));
  const texts = {
    relay_id: input({ required: true, pattern: "[A-Za-z0-9_\\-]{1,64}" }),
    archive: input({ list: "archives", placeholder: "None" }),
    dir: input(),
    archive_lag: input({ placeholder: "5s" }),
    keep: input({ placeholder: "For ever" }),
    keep_archived: input({ placeholder: "For ever" }),
    min_free: input({ placeholder: "No limit" }),
  };
  for (const [name, text] of Object.entries(texts)) text.dataset.field = name;
  const fillGaps = h("input", { type: "checkbox" });
  const submit = async () => {
    const given = Object.fromEntries(Object.entries(texts).map(([name, text]) => [name, text.value.trim()]));
    const request = { ...given, ...source.request(), ...start.request(), fill_gaps: fillGaps.checked };
    location.hash = `#/relays/${(await call("StartRelay", request)).relay_id}`;
  };
  const where = daemon.allow_uris ? "A storage's name or URI." : "A storage's name.";
  const basics = h(
    "div",
    { class: "stack" },
    field("Relay id", texts.relay_id, "Letters, digits, _ and -."),
    start.element,
    field("Archive", texts.archive, `${where} Without one, the binlogs are only on the daemon's disk.`),
    h(
      "datalist",
      { id: "archives" },
      names.map((value) => h("option", { value })),
    ),
  );
  const more = h(
    "div",
    { class: "columns" },
    field("Keep local files for", texts.keep, "Such as 7d."),
    field("Keep archived files for", texts.keep_archived, "Such as 30d."),
    field("Keep free on the disk", texts.min_free, "Such as 15GiB. Below it, the oldest files go."),
    field("Most lag of the archive", texts.archive_lag),
    field("Directory", texts.dir, "On the daemon's machine. By default the id, in its relay_dir."),
    choice(fillGaps, "Go on past purged transactions", "They are recorded as a gap."),
  );
  const content = form(
    submit,
    h("div", { class: "columns" }, basics, source.element),
    h("details", {}, h("summary", {}, "More options"), more),
    actions(submitButton("Start the relay")),
  );
  return [heading, h("section", { class: "card" }, content)];
}
