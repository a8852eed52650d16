// The operations on a relay. Each that ends its stream or removes something asks first.

import { call } from "./api.js";
import { h } from "./dom.js";
import { bytes, counted } from "./format.js";
import { ask } from "./forms.js";
import { timeOf } from "./positions.js";
import { answered } from "./problem.js";
import { sourcePicker, startPicker } from "./relays.js";
import { button, choice, field, input, notice, submitButton, typedConfirmation } from "./widgets.js";

/** @import {Child} from "./dom.js" */
/** @import {Answer, Context, Fields, Relay, Remedy} from "./types.js" */

const UNCOPIED = "Nothing is copied until it is resumed, and the source may purge its binlogs meanwhile.";

/** `done` is given the relay as an operation left it, and what there is to say of it. `remedies` open the
 * same dialogs as the `controls`, with a remedy's fields filled in.
 * @type {(context: Context, relay: Relay, done: (relay: Relay, said?: Child) => void) =>
 *   {controls: Child, remedies: Record<string, (remedy: Remedy) => void>}} */
export function operations({ daemon, signal }, relay, done) {
  const { relay_id } = relay;
  /** @type {(method: string, fields?: Fields) => Promise<any>} */
  const send = (method, fields) => call(method, { ...fields, relay_id });

  function pause() {
    const go = submitButton("Pause the relay", "danger");
    ask(signal, `Pause ${relay_id}?`, h("p", {}, UNCOPIED), go, () => send("PauseRelay").then(done));
  }

  function resume() {
    const effect = h("p", {}, `It connects to ${relay.source}, and goes on from the end of its files.`);
    ask(signal, `Resume ${relay_id}?`, effect, submitButton("Resume the relay"), () => send("ResumeRelay").then(done));
  }

  /** @param {Remedy} [remedy] */
  function reload(remedy) {
    const source = sourcePicker(daemon);
    const other = h("fieldset", { hidden: true, disabled: true }, source.element);
    const moves = h("input", { type: "checkbox" });
    moves.addEventListener("change", () => (other.hidden = other.disabled = !moves.checked));
    const effect = h("p", {}, "The relay reads its secrets again and connects anew.");
    const settings = relaySettings(relay, remedy);
    const body = [effect, choice(moves, "Change the source", "As after a failover."), other, settings.elements];
    const submit = async () =>
      done(await send("ReloadRelay", { ...settings.changes(), ...(moves.checked && source.request()) }));
    ask(signal, `Reload ${relay_id}?`, body.flat(), submitButton("Reload the relay"), submit);
    if (remedy?.input === "source_uri") moves.click();
    else settings.focus();
  }

  /** @param {Remedy} [remedy] */
  function migrate(remedy) {
    const start = startPicker("Begin at", remedy && JSON.parse(remedy.json).start);
    const [typed, go] = typedConfirmation(relay_id, "Migrate the relay");
    const effect = h(
      "p",
      {},
      "This opens a new sub-directory for the source as it is now. Unless GTIDs prove that nothing is missing, a gap ",
      "is recorded before it.",
    );
    ask(signal, `Migrate ${relay_id}?`, [effect, start.element, typed], go, async () => {
      const { relay, sub_directory, file, gap } = await send("MigrateRelay", start.request());
      const next = `Resume the relay to fill ${sub_directory} from ${file}.`;
      done(relay, notice(gap ? "warn" : "good", gap ? "Migrated, with a gap." : "Migrated.", next));
    });
  }

  function purge() {
    const [limit, [typed, go]] = [
      input({ "data-field": "before before_file" }),
      typedConfirmation(relay_id, "Remove the files"),
    ];
    const hint = "A time such as 2026-12-01T00:00:00Z, or a file's name. If empty, all but the newest file.";
    const loss = relay.archive
      ? "What the archive lacks stays."
      : "This relay has no archive, so they are gone for good.";
    const body = [
      h("p", {}, `This removes old files from the daemon's disk. ${loss}`),
      field("Before", limit, hint),
      typed,
    ];
    ask(signal, `Purge ${relay_id}?`, body, go, async (answers) => {
      const request = answered(purgeLimit(limit.value.trim()), answers);
      const { relay, files_total, size_bytes, kept } = await send("PurgeRelay", request);
      done(
        relay,
        notice("", `Removed ${counted(files_total, "file")}, ${bytes(size_bytes)}.`, kept && `Kept: ${kept}`),
      );
    });
  }

  function stop() {
    const [typed, go] = typedConfirmation(relay_id, "Stop the relay");
    const effect = h("p", {}, `${UNCOPIED} Its memory is freed, and its files stay.`);
    ask(signal, `Stop ${relay_id}?`, [effect, typed], go, () => send("StopRelay").then(done));
  }

  function forget() {
    const [typed, go] = typedConfirmation(relay_id, "Forget the relay");
    const effect = h("p", {}, "It leaves the daemon's list. Its files stay in ", h("code", {}, relay.dir), ".");
    /** @param {Answer[]} answers */
    const submit = (answers) =>
      send("StopRelay", answered({ forget: true }, answers)).then(() => (location.hash = "#/relays"));
    ask(signal, `Forget ${relay_id}?`, [effect, typed], go, submit);
  }

  const controls = [
    relay.stage === "running" ? button("Pause", pause) : button("Resume", resume),
    button("Reload", () => reload()),
    relay.stage !== "running" && button("Migrate", () => migrate()),
    button("Purge", purge),
    relay.stage !== "stopped" ? button("Stop", stop) : !relay.declared && button("Forget", forget),
  ];
  return { controls, remedies: { ReloadRelay: reload, MigrateRelay: migrate, PurgeRelay: purge } };
}

/** The fields of a reload, as the relay has them or a remedy wants them. Only those that change are sent, since an
 * archive is shown without its credentials.
 * @param {Relay} relay @param {Remedy} [remedy] */
function relaySettings({ archive, keep, min_free, fill_gaps }, remedy) {
  const wanted = JSON.parse(remedy?.json ?? "{}");
  const settings = [
    ["archive", "Archive", archive?.storage ?? ""],
    ["keep", "Keep local files for", keep],
    ["keep_archived", "Keep archived files for", archive?.keep ?? ""],
    ["min_free", "Keep free on the disk", min_free],
  ].map(([name, label, now]) => ({
    name,
    label,
    now,
    text: input({ value: wanted[name] ?? now, "data-field": name }),
  }));
  const fillGaps = h("input", { type: "checkbox", checked: wanted.fill_gaps ?? fill_gaps });
  const changed = () => settings.filter(({ now, text }) => text.value.trim() !== now);
  const fields = settings.map(({ label, text }) => field(label, text));
  return {
    elements: [
      h("div", { class: "columns" }, fields),
      choice(fillGaps, "Go on past purged transactions", "They are recorded as a gap."),
    ],
    changes: () => ({
      ...Object.fromEntries(changed().map(({ name, text }) => [name, text.value.trim()])),
      fill_gaps: fillGaps.checked,
    }),
    focus: () => settings.find(({ name }) => name === remedy?.input)?.text.select(),
  };
}

/** @param {string} text */
function purgeLimit(text) {
  if (!text) return { inactive: true };
  if (/\.\d+$/.test(text) && !text.includes(":")) return { before_file: text };
  return { before: timeOf(text, "a file such as bin.000007, or ") };
}
