// Calls the daemon over gRPC-Web, and keeps calling while it is away.

import { decode, encode, learn } from "./protobuf.js";

/** @import {Fields, Job, Problem} from "./types.js" */

const [INVALID_ARGUMENT, NOT_FOUND, UNAVAILABLE] = [3, 5, 14];
export const UNAUTHENTICATED = 16;
const TOKEN_KEY = "redoubt.token";
/** A followed job sends a snapshot every second, so this much silence means that the connection is dead. */
const PATIENCE_MS = 10_000;
/** Longer than the daemon waits for its store, and a page until its next call. */
const STORE_MISSED_FOR_MS = 8000;
/** These wait for a storage, a target, a source or another replica, and the daemon sets their deadlines. */
const SLOW_CALLS = [
  "ReadMeta",
  "Inspect",
  "Seal",
  "GetTarget",
  "ClearLedger",
  "MoveTable",
  "Rebalance",
  "StartRelay",
  "PauseRelay",
  "ResumeRelay",
  "ReloadRelay",
  "MigrateRelay",
  "PurgeRelay",
  "StopRelay",
  "ListBackups",
  "CheckBackups",
  "DeleteBackup",
  "GetReadiness",
  "GetHistory",
  "GetActivity",
];
/** @type {Record<string, string>} */
const ANSWERS = { StartApply: "Job", Status: "Job", Cancel: "Job", Resume: "Job", GetReport: "Report" };
for (const verb of ["Start", "Pause", "Resume", "Reload", "Stop", "Get"]) ANSWERS[`${verb}Relay`] = "Relay";
for (const kind of ["Backup", "Restore", "Drill", "Undo"]) ANSWERS[`Start${kind}`] = "Job";
ANSWERS.CheckBackups = "ListBackupsResponse";

/** @param {string} method */
function serviceOf(method) {
  if (/Backup|Restore|Drill|Readiness/.test(method)) return "BackupService";
  if (/Undo|History|Activity/.test(method)) return "UndoService";
  return method.includes("Relay") ? "RelayService" : "RecoveryService";
}

class CallError extends Error {
  /** @param {number} code A gRPC code. @param {string} message @param {Partial<Problem>} [details] */
  constructor(code, message, details) {
    super(message);
    this.code = code;
    this.problem = details && /** @type {Problem} */ ({ remedies: [], ...details, cause: message });
  }
}

/** The field and the remedies of a call that the daemon has turned down. @param {unknown} error */
export const problemOf = (error) => (error instanceof CallError ? error.problem : undefined);

/** For what the page itself finds wrong with a field. @type {(field: string, message: string) => Error} */
export const fieldError = (field, message) => new CallError(INVALID_ARGUMENT, message, { field });

/** @type {(error: unknown, code: number) => boolean} */
export const hasCode = (error, code) => error instanceof CallError && error.code === code;

/** There is no such job or relay, and asking again will not help. @param {unknown} error */
export const isAbsence = (error) => hasCode(error, NOT_FOUND) || hasCode(error, INVALID_ARGUMENT);

/** Kept for this tab only. */
export const token = {
  get: () => sessionStorage.getItem(TOKEN_KEY),
  /** @param {string} value */
  set: (value) => sessionStorage.setItem(TOKEN_KEY, value),
  forget: () => sessionStorage.removeItem(TOKEN_KEY),
};

let described = false;
let storeMissedAt = -Infinity;

/** The daemon answers while a shared store is away, and pages keep what they show, so only failed calls tell. */
export const isStoreAway = () => performance.now() - storeMissedAt < STORE_MISSED_FOR_MS;

/** @returns {never} */
function unreachable() {
  throw new CallError(UNAVAILABLE, "The daemon does not answer.");
}

/** @param {AbortSignal} signal */
async function describe(signal) {
  const response = await fetch("dashboard/descriptors.bin", { signal }).catch(unreachable);
  if (!response.ok) unreachable();
  learn(new Uint8Array(await response.arrayBuffer().catch(unreachable)));
  described = true;
}

/** @param {ReadableStream<Uint8Array>} body */
async function* frames(body) {
  const reader = body.getReader();
  let pending = new Uint8Array();
  for (;;) {
    const { value } = await reader.read().catch(unreachable);
    if (!value) return;
    const joined = new Uint8Array(pending.length + value.length);
    joined.set(pending);
    joined.set(value, pending.length);
    for (pending = joined; pending.length >= 5;) {
      const end = 5 + new DataView(pending.buffer, pending.byteOffset).getUint32(1);
      if (pending.length < end) break;
      yield { isTrailer: pending[0] >= 128, bytes: pending.subarray(5, end) };
      pending = pending.subarray(end);
    }
  }
}

/** @type {(method: string, request: Fields, signal?: AbortSignal) => AsyncGenerator<any>} */
async function* stream(method, request, signal) {
  const hangUp = new AbortController();
  const abort = () => hangUp.abort();
  let timer = 0;
  const expectMore = () => {
    clearTimeout(timer);
    if (!SLOW_CALLS.includes(method)) timer = setTimeout(abort, PATIENCE_MS);
  };
  signal?.throwIfAborted();
  signal?.addEventListener("abort", abort);
  try {
    expectMore();
    if (!described) await describe(hangUp.signal);
    const body = Uint8Array.from([0, 0, 0, 0, 0, ...encode(`.redoubt.v1.${method}Request`, request)]);
    new DataView(body.buffer).setUint32(1, body.length - 5);
    const headers = new Headers({ "content-type": "application/grpc-web+proto", "x-grpc-web": "1" });
    if (token.get()) headers.set("authorization", `Bearer ${token.get()}`);
    const options = { method: "POST", headers, body, signal: hangUp.signal };
    const response = await fetch(`redoubt.v1.${serviceOf(method)}/${method}`, options).catch(unreachable);
    if (!response.ok || !response.body) unreachable();
    const outcome = new Map(response.headers);
    for await (const { isTrailer, bytes } of frames(response.body)) {
      signal?.throwIfAborted();
      expectMore();
      if (!isTrailer) yield decode(`.redoubt.v1.${ANSWERS[method] ?? `${method}Response`}`, bytes);
      else
        for (const [, name, value] of new TextDecoder().decode(bytes).matchAll(/(.+?): ?(.*)/g))
          outcome.set(name, value);
    }
    const code = Number(outcome.get("grpc-status") ?? unreachable());
    const details = detailsOf(outcome.get("grpc-status-details-bin") ?? "");
    if (details?.code === "STORE_UNAVAILABLE") storeMissedAt = performance.now();
    if (code !== 0) throw new CallError(code, unescaped(outcome.get("grpc-message") ?? `gRPC code ${code}`), details);
  } finally {
    clearTimeout(timer);
    signal?.removeEventListener("abort", abort);
    abort();
  }
}

/** @param {string} base64 @returns {Partial<Problem> | undefined} */
function detailsOf(base64) {
  const { details } = decode(
    "Status",
    Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0)),
  );
  const own = details.find((/** @type {Fields} */ detail) => detail.type_url.endsWith("/redoubt.v1.Error"));
  return own && decode(".redoubt.v1.Error", own.value);
}

/** @param {string} message */
function unescaped(message) {
  try {
    return decodeURIComponent(message);
  } catch {
    return message;
  }
}

/** The whole answer. The lists and the text of a stream continue from one message to the next.
 * @type {(method: string, request: Fields, signal?: AbortSignal) => Promise<any>} */
export async function call(method, request, signal) {
  let whole;
  for await (const part of stream(method, request, signal)) {
    for (const [name, value] of Object.entries(whole ? part : {})) {
      if (Array.isArray(value) || name === "text") whole[name] = whole[name].concat(value);
    }
    whole ??= part;
  }
  return whole;
}

/** @type {(milliseconds: number) => Promise<void>} */
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** @param {Job} job */
export const isActive = (job) => job.state === "queued" || job.state === "running";

/** Whether what the job writes to its target is meant to stay. @param {Job} job */
export const isRecovery = (job) => job.mode === "apply" || job.mode === "restore";

/** Or its preview. @param {Job} job */
export const isUndo = (job) => job.mode.startsWith("undo");

/** Tells `show` about a job until `signal` fires, through restarts of the daemon and resumes by other callers. Fails
 * only if there is no such job.
 * @type {(job_id: string, signal: AbortSignal, show: (job: Job) => void) => Promise<void>} */
export async function watch(job_id, signal, show) {
  while (!signal.aborted) {
    /** @type {Job | undefined} */
    let job;
    try {
      show((job = /** @type {Job} */ (await call("Status", { job_id }, signal))));
      // A browser opens six connections to a host. Streams in hidden tabs would leave none for a Cancel.
      if (isActive(job) && !document.hidden) {
        for await (const next of stream("Status", { job_id, follow: true }, signal)) {
          show(next);
          if (document.hidden) break;
        }
      }
    } catch (error) {
      // A followed stream ends with the job's own error, which its last snapshot has told already.
      const isAbsent = !job && isAbsence(error);
      if (!signal.aborted && (isAbsent || !(error instanceof CallError))) throw error;
    }
    await sleep(1000);
  }
}
