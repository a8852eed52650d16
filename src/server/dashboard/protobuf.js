// Encodes and decodes the API's messages by the daemon's own descriptors.
//
// Fields keep their names from the proto files, as in a remedy's JSON. An enum value loses its prefix and its capitals:
// JOB_STATE_NEEDS_INPUT is "needs_input". Integers become numbers, but for a TSO, which needs all 64 bits.

/** @import {Fields} from "./types.js" */
/** @typedef {{name: string, number: number, type: number, label?: number,
 *   type_name?: string, proto3_optional?: boolean}} Field */

const [DOUBLE, INT32, BOOL, STRING, MESSAGE, BYTES, ENUM] = [1, 5, 8, 9, 11, 12, 14];
const [VARINT, FIXED64, DELIMITED] = [0, 1, 2];
const REPEATED = 3;

/** @type {(number: number, name: string, type: number) => Field} */
const one = (number, name, type) => ({ number, name, type });
/** @type {(number: number, name: string, type_name: string) => Field} */
const many = (number, name, type_name) => ({ number, name, type: MESSAGE, label: REPEATED, type_name });

/** By full name. It starts with as much of descriptor.proto as it takes to read the rest. */
const messages = /** @type {Record<string, Field[]>} */ ({
  Files: [many(1, "files", "File")],
  File: [one(2, "name", STRING), many(4, "messages", "Message"), many(5, "enums", "Enum")],
  Message: [
    one(1, "name", STRING),
    many(2, "fields", "Field"),
    many(3, "messages", "Message"),
    many(4, "enums", "Enum"),
  ],
  Field: [
    one(1, "name", STRING),
    one(3, "number", INT32),
    one(4, "label", INT32),
    one(5, "type", INT32),
    one(6, "type_name", STRING),
    one(17, "proto3_optional", BOOL),
  ],
  Enum: [many(2, "values", "Value"), one(1, "name", STRING)],
  Value: [one(1, "name", STRING), one(2, "number", INT32)],
  // What a failed call has in its trailers.
  Status: [many(3, "details", "Any")],
  Any: [one(1, "type_url", STRING), one(2, "value", BYTES)],
});
/** @type {Record<string, string[]>} */
const enums = {};

/** @param {Uint8Array} descriptors An encoded FileDescriptorSet. */
export function learn(descriptors) {
  /** @type {(scope: Fields, prefix: string) => void} */
  const visit = (scope, prefix) => {
    const path = `${prefix}.${scope.name}`;
    if (scope.fields) messages[path] = scope.fields;
    for (const { name, values } of scope.enums) {
      const words = (enums[`${path}.${name}`] = /** @type {string[]} */ ([]));
      const shared = values[0].name.length - "UNSPECIFIED".length;
      for (const value of values) words[value.number] = value.name.slice(shared).toLowerCase();
    }
    for (const message of scope.messages) visit(message, path);
  };
  for (const file of decode("Files", descriptors).files) visit(file, "");
}

/** @type {(type: string, name: string) => Field | undefined} */
const fieldOf = (type, name) => messages[type].find((field) => field.name === name);

/** A map's entries are the only nested messages of the API. @param {Field} field */
const isMap = (field) => /^\.redoubt\.v1\.\w+\.\w+Entry$/.test(field.type_name ?? "");

/** @param {Field} field */
function absent(field) {
  if (field.label === REPEATED) return isMap(field) ? Object.create(null) : [];
  if (field.type === MESSAGE || field.proto3_optional) return undefined;
  return field.type === STRING || field.type === ENUM ? "" : field.type === BOOL ? false : 0;
}

const utf8 = new TextDecoder("utf-8", { ignoreBOM: true });

/** @type {(type: string, bytes: Uint8Array) => Fields} */
export function decode(type, bytes) {
  const fields = messages[type];
  const message = Object.fromEntries(fields.map((field) => [field.name, absent(field)]));
  let at = 0;
  /** @param {number} length */
  const skip = (length) => {
    if (at + length > bytes.length) throw new Error("The daemon's answer is cut short.");
    return (at += length) - length;
  };
  const varint = () => {
    for (let value = 0n, shift = 0n; ; shift += 7n) {
      const byte = bytes[skip(1)];
      value |= BigInt(byte & 127) << shift;
      if (byte < 128) return value;
    }
  };
  while (at < bytes.length) {
    const tag = Number(varint());
    const wire = tag & 7;
    const raw =
      wire === VARINT
        ? varint()
        : bytes.subarray(skip(wire === DELIMITED ? Number(varint()) : wire === FIXED64 ? 8 : 4), at);
    const field = fields.find((field) => field.number === tag >>> 3);
    if (!field) continue;
    const value = interpret(field, raw);
    if (isMap(field)) message[field.name][value.key] = value.value;
    else if (field.label === REPEATED) message[field.name].push(value);
    else message[field.name] = value;
  }
  return message;
}

/** @type {(field: Field, raw: bigint | Uint8Array) => any} */
function interpret({ name, type, type_name = "" }, raw) {
  if (typeof raw === "bigint") {
    if (type === ENUM) return enums[type_name][Number(raw)] ?? "unknown";
    return type === BOOL ? raw !== 0n : name === "tso" ? raw : Number(raw);
  }
  if (type === DOUBLE) return new DataView(raw.buffer, raw.byteOffset).getFloat64(0, true);
  return type === MESSAGE ? decode(type_name, raw) : type === BYTES ? raw : utf8.decode(raw);
}

/** @param {bigint | number | string | boolean} number */
function varintBytes(number) {
  const bytes = [];
  let left = BigInt.asUintN(64, BigInt(number));
  for (; left > 127n; left >>= 7n) bytes.push(Number(left & 127n) | 128);
  return [...bytes, Number(left)];
}

/** An unknown field is an error: dropping it would send another request than the one meant.
 * @type {(type: string, message: Fields) => number[]} */
export function encode(type, message) {
  return Object.entries(message).flatMap(([name, given]) => {
    const field = fieldOf(type, name);
    if (!field) throw new Error(`${type} has no field ${name}.`);
    if (given === undefined) return [];
    const entries = () => Object.entries(given).map(([key, value]) => ({ key, value }));
    /** @type {any[]} */
    const values = isMap(field) ? entries() : field.label === REPEATED ? given : [given];
    return values.flatMap((value) => {
      const { number, type, type_name = "" } = field;
      if (type !== STRING && type !== MESSAGE) {
        return [...varintBytes(number << 3), ...varintBytes(type === ENUM ? enums[type_name].indexOf(value) : value)];
      }
      const body = type === STRING ? new TextEncoder().encode(value) : encode(type_name, value);
      return [...varintBytes((number << 3) | DELIMITED), ...varintBytes(body.length), ...body];
    });
  });
}
