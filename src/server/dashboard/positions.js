// Reads the points of a log that an operator types.

/** @import {Fields} from "./types.js" */

const A_TIME = "a time with its zone, such as 2026-12-20T14:30:00Z";

/** Milliseconds since 1970, if `text` is a time with a zone. @param {string} text */
export function parseTime(text) {
  const [, day, time, zone] =
    /^(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d(?::\d\d(?:\.\d+)?)?) ?(Z|UTC|[+-]\d\d:\d\d)$/.exec(text) ?? [];
  const millis = Date.parse(`${day}T${time}${zone?.replace("UTC", "Z")}`);
  // Date.parse takes 30 February for a day in March.
  return day && !Number.isNaN(millis) && new Date(day).toISOString().startsWith(day) ? millis : undefined;
}

/** As a request gives it. `others` are the forms that would do too. @type {(text: string, others?: string) => Fields} */
export function timeOf(text, others = "") {
  const milliseconds = parseTime(text);
  if (milliseconds === undefined) throw new Error(`Give ${others}${A_TIME}.`);
  return { seconds: Math.floor(milliseconds / 1000), nanos: (milliseconds % 1000) * 1e6 };
}

/** A GTID set or FILE:POSITION. @param {string} text @returns {Fields | undefined} */
export function exactly(text) {
  const [, file, offset] = /^(.+\.\d+):(\d+)$/.exec(text) ?? [];
  if (file && !file.includes("://")) return { file, offset };
  // A date has the form of a MariaDB GTID.
  const isSet = /^([0-9a-f]{8}-[0-9a-f-]{27}:|\d+-\d+-\d+(,|$))/i.test(text) && !/^\d{4}-\d\d-\d\d$/.test(text);
  return isSet ? { gtid_set: text } : undefined;
}

/** A point in binlogs. @param {string} text */
export const binlogPoint = (text) => exactly(text) ?? { time: timeOf(text, "a GTID, FILE:POSITION, or ") };

/** The fields that say where a target stands. @param {string} text @returns {Fields} */
export function startOf(text) {
  const uri = text.startsWith("/") ? `file://${text.split("/").map(encodeURIComponent).join("/")}` : text;
  return exactly(text) ? { from: exactly(text) } : { from_backup: uri };
}
