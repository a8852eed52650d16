// The first step of a guided start: which log, which target, and the job's options.

import { fill, h, patch } from "./dom.js";
import { keep } from "./draft.js";
import { bytes } from "./format.js";
import { liveReplicas } from "./replicas.js";
import { lookAt, targetBadge } from "./target.js";
import { choice, field, input, newId } from "./widgets.js";

/** @import {Daemon, Fields, Place} from "./types.js" */

export const MOST_REPLICAS = 100;

/** `name` is empty when the operator gives a URI, for which `entry` holds the fields. A place's `note` stands under it.
 * With `isKept`, the draft has the choice, though `chosen` comes first.
 * @type {(title: string, places: (Place & {note?: HTMLElement})[], entry?: HTMLFieldSetElement,
 *   options?: {chosen?: string, isKept?: boolean}) => {element: HTMLElement, name: () => string}} */
export function picker(title, places, entry, { chosen, isKept } = {}) {
  const group = newId();
  const values = [...places.map((place) => place.name), ...(entry ? [""] : [])];
  // Of several targets none is chosen beforehand: the wrong one is too easy to overlook.
  const radios = values.map((value) =>
    h("input", {
      type: "radio",
      name: group,
      value,
      required: true,
      checked: !!value && places.length === 1,
    }),
  );
  const save = isKept && keep(title, Object.fromEntries(radios.map((radio) => [radio.value, radio])));
  if (chosen) for (const radio of radios) radio.checked = radio.value === chosen;
  if (chosen && save) save();
  const onchange = () => entry && (entry.hidden = entry.disabled = places.length > 0 && !radios[places.length].checked);
  const options = places.map((place, at) =>
    choice(radios[at], h("strong", {}, place.name), place.description, h("code", {}, place.location), place.note),
  );
  const other = entry && places.length > 0 && choice(radios[places.length], `Another ${title.toLowerCase()}`);
  const none =
    !values.length &&
    h("p", { class: "notice warn" }, `The daemon's settings name no ${title.toLowerCase()}, and allow no URIs.`);
  onchange();
  return {
    element: h("fieldset", { class: "stack tight", onchange }, h("legend", {}, title), options, other, entry, none),
    name: () => radios.find((radio) => radio.checked)?.value ?? "",
  };
}

/** @type {(uri: string, password: string) => string} */
export function withPassword(uri, password) {
  if (!password) return uri;
  const [, user, rest] = /^([^/]+\/\/[^:@/]+)(@.*)$/s.exec(uri) ?? [];
  if (!user)
    throw new Error("With a password, the URI needs a user and no password of its own: mysql://user@host:3306/");
  return `${user}:${encodeURIComponent(password)}${rest}`;
}

/** `request` gives the fields of a StartApply, and `take` sets those that a remedy has given.
 * @type {(daemon: Daemon, signal: AbortSignal) =>
 *   {elements: HTMLElement[], request: () => Fields, take: (fields: Fields) => void}} */
export function places(daemon, signal) {
  const storageUri = input({ required: true, placeholder: "s3://bucket/prefix" });
  const sinkUri = input({ required: true, placeholder: "mysql://user@host:3306/?time-zone=UTC" });
  const password = input({ type: "password", autocomplete: "new-password" });
  /** @param {HTMLElement[]} fields */
  const entry = (...fields) => (daemon.allow_uris ? h("fieldset", { class: "stack tight" }, fields) : undefined);
  const storage = picker(
    "Storage",
    daemon.storages,
    entry(field("Storage URI", storageUri, "A file:// path is on the daemon's machine.")),
    // The address may name one, as a relay's page does.
    { chosen: location.hash.split("/")[2], isKept: true },
  );
  // From now on the draft has the choice.
  history.replaceState(null, "", "#/new");
  const targets = daemon.targets.map((place) => ({ ...place, note: h("span", {}, targetBadge()) }));
  const login = entry(field("Sink URI", sinkUri), field("Password", password, "It is not kept over a reload."));
  const target = picker("Target", targets, login, { isKept: true });
  // One after another, since a browser has few connections and a target may not answer.
  (async () => {
    for (const { name, note } of targets) patch(note, targetBadge(await lookAt({ target: name }, signal)));
  })();

  const verify = h("input", { type: "checkbox", checked: true });
  const [changefeed, rate] = [input(), input({ type: "number", min: 0, placeholder: "No limit" })];
  const memory = input({ placeholder: bytes(daemon.job_memory_limit_bytes).replace(" ", "") });
  const filter = h("textarea", { rows: 2, spellcheck: "false", placeholder: "shop.*\n!shop.tmp_*" });
  const zone = input({ placeholder: "As in the target's URI" });
  const more = h(
    "div",
    { class: "columns" },
    field("Changefeed", changefeed, "Needed only if the storage holds several."),
    field("Memory quota", memory),
    field("Table rules", filter, "One a line. Without any, every table is replayed."),
    field("Rows a second, at most", rate),
    field("Time zone", zone, "That of the TiCDC servers, or of the source's machine."),
  );
  const [replicas, spread] = [input({ type: "number", min: 1, max: MOST_REPLICAS, placeholder: "1" }), h("div")];
  const offerReplicas = async () => {
    const live = (await liveReplicas()).filter((replica) => !replica.stopping).length;
    const hint = `How many share the work; ${live} are live. Binlogs are replayed by one.`;
    if (live > 1) fill(spread, h("div", { class: "columns" }, field("Replicas", replicas, hint), h("div")));
  };
  const controls = {
    storage: storageUri,
    sink_uri: sinkUri,
    verify,
    changefeed,
    memory_limit: memory,
    filter,
    max_rows_per_second: rate,
    time_zone: zone,
    replicas,
  };
  for (const [name, control] of Object.entries(controls)) control.dataset.field = name;
  const save = keep("places", controls);
  const hasOptions = [changefeed, memory, filter, rate, zone].some((control) => control.value);
  // Without the list, the recovery can still be started on one replica.
  if (daemon.can_spread) offerReplicas().catch(() => {});
  return {
    elements: [
      h("div", { class: "columns" }, storage.element, target.element),
      choice(verify, "Verify afterwards", "Reads every touched row back and compares it with the log."),
      spread,
      h("details", { open: hasOptions }, h("summary", {}, "More options"), more),
    ],
    take(fields) {
      changefeed.value = fields.changefeed ?? changefeed.value;
      save();
    },
    request: () => ({
      time_zone: zone.value.trim(),
      storage: storage.name() || storageUri.value.trim(),
      target: target.name(),
      sink_uri: target.name() ? "" : withPassword(sinkUri.value.trim(), password.value),
      verify: verify.checked,
      changefeed: changefeed.value.trim(),
      memory_limit: memory.value.trim(),
      filter: filter.value
        .split("\n")
        .map((rule) => rule.trim())
        .filter(Boolean),
      max_rows_per_second: rate.valueAsNumber || 0,
      replicas: (replicas.isConnected && replicas.valueAsNumber) || 0,
    }),
  };
}
