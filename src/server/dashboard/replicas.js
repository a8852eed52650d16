// The list of the live daemons that share a job store.

import { call, sleep } from "./api.js";
import { h, patch } from "./dom.js";
import { bytes, clock, count } from "./format.js";
import { empty, shortList } from "./pager.js";
import { badge, bar, facts, failure, notice, table } from "./widgets.js";

/** @import {Context, Relay, Replica} from "./types.js" */

const SHOWN_LINKS = 8;

/** @type {(signal?: AbortSignal) => Promise<Replica[]>} */
export const liveReplicas = async (signal) => (await call("ListReplicas", {}, signal)).replicas;

/** Whether any of the names holds the query, in any case. @type {(names: string[], query: string) => boolean} */
export const named = (names, query) => names.some((name) => name.toLowerCase().includes(query.trim().toLowerCase()));

/** @type {(page: string, ids: string[]) => import("./dom.js").Child} */
const links = (page, ids) => [
  ids.slice(0, SHOWN_LINKS).map((id) => h("div", {}, h("a", { href: `#/${page}/${id}` }, id))),
  ids.length > SHOWN_LINKS && h("small", {}, `and ${count(ids.length - SHOWN_LINKS)} more`),
];

/** @param {Replica} replica */
function row(replica) {
  const { name, memory_reserved_bytes: reserved, memory_limit_bytes: limit } = replica;
  return [
    [h("strong", {}, name), h("small", {}, `Redoubt ${replica.version}`)],
    [badge(replica.stopping ? "stopping" : "live"), h("small", {}, `started ${clock(replica.start_time)}`)],
    [`${bytes(reserved)} of ${bytes(limit)}`, bar(`Memory reserved on ${name}`, reserved / Math.max(limit, 1))],
    links("jobs", replica.jobs),
    links("jobs", replica.assisting),
    links("relays", replica.relays),
  ];
}

/** @param {Replica[]} replicas */
function totals(replicas) {
  const sum = (/** @type {(replica: Replica) => number} */ part) => replicas.reduce((all, one) => all + part(one), 0);
  const [stopping, limit] = [sum((one) => Number(one.stopping)), sum((one) => one.memory_limit_bytes)];
  return facts(
    [
      ["Live", [count(replicas.length - stopping), stopping > 0 && h("small", {}, ` and ${count(stopping)} stopping`)]],
      ["Memory reserved", [bytes(sum((one) => one.memory_reserved_bytes)), h("small", {}, ` of ${bytes(limit)}`)]],
      ["Jobs", count(sum((one) => one.jobs.length))],
      ["Relays", count(sum((one) => one.relays.length))],
    ],
    "figures",
  );
}

/** @param {Replica[]} replicas */
const render = (replicas) =>
  replicas.length
    ? table(["Replica", "State", "Memory reserved", "Owns", "Assists", "Relays"], replicas.map(row))
    : empty("No such replica is live.");

/** A relay whose replica is gone is in no replica's row. @param {Relay} relay */
const notCopying = ({ relay_id, error, retry }) =>
  notice(
    "bad",
    "A relay has stopped copying:",
    h("a", { href: `#/relays/${relay_id}` }, relay_id),
    `, because ${error?.cause ?? retry?.reason}.`,
  );

/** @param {Context} context */
export function replicasPage({ daemon, signal }) {
  document.title = "Replicas · Redoubt";
  const [fault, figures] = [h("div", { role: "status", class: "stack" }), h("section", { class: "card" })];
  /** @type {import("./pager.js").ShortList<Replica>} */
  const list = shortList("Find a replica, job or relay", 25, render, (one, query) =>
    named([one.name, ...one.jobs, ...one.assisting, ...one.relays], query),
  );
  const body = h(
    "div",
    { class: "stack", hidden: true },
    figures,
    h("section", { class: "card flush even roster" }, list.element),
  );
  const refresh = async () => {
    const replicas = await liveReplicas(signal);
    patch(figures, totals(replicas));
    list.show(replicas);
    body.hidden = false;
    /** @type {{relays: Relay[]}} */
    const { relays } = await call("ListRelays", {}, signal);
    patch(fault, relays.filter(({ health }) => health === "failing").map(notCopying));
  };
  (async () => {
    // A list that is shown stays through an outage.
    for (; !signal.aborted; await sleep(1500))
      await refresh().catch((error) => patch(fault, body.hidden && failure(error)));
  })();
  const alone = notice("", "This daemon works alone.", "Replicas need a shared job store.");
  return [
    h("div", { class: "heading" }, h("h1", {}, "Replicas")),
    h("div", { class: "stack" }, !daemon.replica && alone, fault, body),
  ];
}
