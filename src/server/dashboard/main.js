// Keeps in touch with the daemon, asks for a token when it wants one, and shows the page that the address names.

import { UNAUTHENTICATED, call, hasCode, isStoreAway, sleep, token } from "./api.js";
import { backupsPage } from "./backups.js";
import { changesPage } from "./changes.js";
import { fill, h, patch } from "./dom.js";
import { forgetDraft } from "./draft.js";
import { bytes } from "./format.js";
import { form } from "./forms.js";
import { jobPage } from "./job.js";
import { jobsPage } from "./jobs.js";
import { relayPage } from "./relay.js";
import { newRelayPage, relaysPage } from "./relays.js";
import { replicasPage } from "./replicas.js";
import { restorePage } from "./restore.js";
import { startPage } from "./start.js";
import { actions, field, input, submitButton } from "./widgets.js";

/** @import {Daemon} from "./types.js" */

const THEME_KEY = "redoubt.theme";
const STORE_AWAY = "The job store does not answer. What is shown may be out of date.";

/** @param {string} selector */
const find = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

/** @type {Daemon | "locked" | undefined} */
let daemon;
let leave = new AbortController();

function signInPage() {
  const secret = input({ type: "password", required: true });
  const submit = async () => {
    if (!/^[!-~]+$/.test(secret.value.trim())) throw new Error("A token is one word of printable ASCII.");
    token.set(secret.value.trim());
    await greet();
    if (daemon === "locked") throw new Error("The daemon does not know this token.");
  };
  document.title = "Sign in · Redoubt";
  const entry = field("Token", secret, "One of the tokens in the daemon's settings. Only this tab keeps it.");
  return h(
    "div",
    { class: "card sign-in" },
    form(submit, h("h1", {}, "Sign in"), entry, actions(submitButton("Sign in"))),
  );
}

function route() {
  if (!daemon) return;
  leave.abort();
  leave = new AbortController();
  const [, page, id] = location.hash.split("/");
  if (daemon === "locked") {
    fill(find("main"), signInPage());
    return find("main input").focus();
  }
  const context = { daemon, signal: leave.signal };
  /** @type {Map<string, () => import("./dom.js").Child>} */
  const pages = new Map([
    ["new", () => startPage(context)],
    ["jobs", () => (id ? jobPage(context, id) : jobsPage(context))],
    ["new-relay", () => newRelayPage(context)],
    ["relays", () => (id ? relayPage(context, id) : relaysPage(context))],
    ["replicas", () => replicasPage(context)],
    ["changes", () => changesPage(context)],
    ["backups", () => backupsPage(context, id)],
    ["restore", () => restorePage(context, id)],
  ]);
  fill(find("main"), pages.get(page)?.() ?? jobsPage(context));
  find("h1").tabIndex = -1;
  find("h1").focus();
}

async function greet() {
  const [before, sent] = [daemon, token.get()];
  const answer = await call("GetServerInfo", {}).catch((error) => {
    if (hasCode(error, UNAUTHENTICATED)) return "locked";
    throw error;
  });
  if (sent !== token.get()) return;
  if (answer === "locked") token.forget();
  daemon = /** @type {Daemon | "locked"} */ (answer);
  const known = daemon !== "locked" && daemon;
  find("#sign-out").hidden = !token.get();
  const who = known && known.caller !== "anonymous" && [...new Set([known.caller, known.role])].join(" · ");
  patch(find("#caller"), who);
  const memory = known && `${bytes(known.memory_reserved_bytes)} of ${bytes(known.memory_limit_bytes)} reserved`;
  patch(
    find("#daemon"),
    known && `Redoubt ${known.version} · ${memory}`,
    known && known.replica && ` on ${known.replica}`,
  );
  find("#replicas").hidden = !(known && known.replica);
  /** @param {typeof before} one */
  const access = (one) => (typeof one === "object" ? one.role : one);
  if (access(before) !== access(daemon)) route();
}

function offerThemes() {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const preferred = () => (system.matches ? "dark" : "light");
  const apply = () => {
    root.dataset.theme = localStorage.getItem(THEME_KEY) ?? preferred();
    patch(find("#theme"), root.dataset.theme === "dark" ? "Light theme" : "Dark theme");
  };
  find("#theme").addEventListener("click", () => {
    const other = root.dataset.theme === "dark" ? "light" : "dark";
    if (other === preferred()) localStorage.removeItem(THEME_KEY);
    else localStorage.setItem(THEME_KEY, other);
    apply();
  });
  system.addEventListener("change", apply);
  apply();
}

offerThemes();
addEventListener("hashchange", async () => {
  // A relay that was started a moment ago is not yet among the storages.
  if (/^#\/(new\/|backups|restore|changes)/.test(location.hash)) await greet().catch(() => {});
  route();
});
find("#sign-out").addEventListener("click", () => {
  token.forget();
  forgetDraft();
  location.reload();
});
for (;;) {
  const complaint = await greet().catch((error) => `${error.message} Reconnecting; what is shown may be out of date.`);
  patch(find("#connection"), complaint || (isStoreAway() && STORE_AWAY));
  // While signed out, each call would count as a denied request, and an open tab would raise that alert.
  do await sleep(2000);
  while (daemon === "locked");
}
