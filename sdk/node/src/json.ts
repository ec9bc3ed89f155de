import { randomUUID } from "node:crypto";
import { fromReference } from "./blobs/blob.js";
import { Failure } from "./errors.js";

const MAX_PAYLOAD_BYTES = 2 * 1024 * 1024;
const MAX_DEPTH = 100;

const MAY_HOLD_LARGE_INTEGER = /\d{16}/;
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;
const INTEGER = /^-?\d+$/;

/** Reads JSON text. An integer that a double could round becomes a bigint, and a reference a Blob. */
export function decode(text: string): unknown {
  if (!MAY_HOLD_LARGE_INTEGER.test(text)) {
    return JSON.parse(text, text.includes('"$blob"') ? (_key, value) => fromReference(value) : undefined);
  }

  // Node 20 does not give a reviver a number's source text, so large integers are first rewritten as strings
  // with a random prefix, which the reviver converts.
  const mark = randomUUID();
  const marked = text.replace(STRING_OR_NUMBER, (token) =>
    INTEGER.test(token) && !Number.isSafeInteger(Number(token)) ? `"${mark}${token}"` : token,
  );
  return JSON.parse(marked, (_key, value: unknown) =>
    typeof value === "string" && value.startsWith(mark)
      ? BigInt(value.slice(mark.length))
      : fromReference(value),
  );
}

/** Like `decode`, but returns undefined for empty text, which is how the server sends "no value". */
export function decodeOptional(text: string): unknown {
  return text === "" ? undefined : decode(text);
}

/**
 * Returns a value's JSON text, or throws a Failure that names the part of `subject` that JSON cannot
 * represent.
 */
export function encode(value: unknown, subject: string, maxBytes = MAX_PAYLOAD_BYTES): string {
  const text = value === undefined ? "null" : new Encoder(subject).write(value);
  const bytes = Buffer.byteLength(text);
  if (bytes > maxBytes) {
    const advice = maxBytes === MAX_PAYLOAD_BYTES ? " Send large data as a Blob." : "";
    throw new Failure(`${subject} is ${bytes} bytes, and the limit is ${maxBytes}.${advice}`, {
      code: "PAYLOAD_TOO_LARGE",
    });
  }
  return text;
}

/** Names a part of a value, as in `input.lines[2].price`. */
export function fieldName(subject: string, path: readonly PropertyKey[]): string {
  return subject + path.map((key) => (typeof key === "number" ? `[${key}]` : `.${String(key)}`)).join("");
}

class Encoder {
  readonly #subject: string;
  readonly #path: PropertyKey[] = [];
  readonly #ancestors: object[] = [];

  constructor(subject: string) {
    this.#subject = subject;
  }

  write(value: unknown): string {
    switch (typeof value) {
      case "string":
        return JSON.stringify(value);
      case "boolean":
      case "bigint":
        return String(value);
      case "number":
        return this.#number(value);
      case "object":
        return value === null ? "null" : this.#nested(value);
      default:
        return this.#refuse(value === undefined ? "undefined" : `a ${typeof value}`);
    }
  }

  #number(value: number): string {
    if (!Number.isFinite(value)) return this.#refuse(String(value));
    if (Object.is(value, -0)) return "-0.0";

    // A very large double is written with an exponent. In plain digits, a reader would take it for an exact
    // integer with a different value.
    return Math.abs(value) > Number.MAX_SAFE_INTEGER ? value.toExponential() : String(value);
  }

  #nested(value: object): string {
    if (this.#ancestors.includes(value)) return this.#refuse("a cycle");
    if (this.#ancestors.length >= MAX_DEPTH) return this.#refuse(`nested over ${MAX_DEPTH} deep`);

    this.#ancestors.push(value);
    const text = Array.isArray(value) ? this.#array(value) : this.#object(value);
    this.#ancestors.pop();
    return text;
  }

  #array(items: unknown[]): string {
    return `[${Array.from(items, (item, index) => this.#member(index, item)).join(",")}]`;
  }

  #object(value: object): string {
    if (value instanceof Date && Number.isNaN(value.getTime())) return this.#refuse("an invalid Date");
    if ("toJSON" in value && typeof value.toJSON === "function" && !ArrayBuffer.isView(value)) {
      return this.write(value.toJSON());
    }

    const kind = Object.prototype.toString.call(value).slice("[object ".length, -1);
    if (kind !== "Object") return this.#refuse(`of type ${kind}`);

    const members = Object.entries(value)
      .filter(([, item]) => item !== undefined)
      .map(([key, item]) => `${JSON.stringify(key)}:${this.#member(key, item)}`);
    return `{${members.join(",")}}`;
  }

  #member(key: PropertyKey, item: unknown): string {
    this.#path.push(key);
    const text = this.write(item);
    this.#path.pop();
    return text;
  }

  #refuse(what: string): never {
    throw new Failure(`${fieldName(this.#subject, this.#path)} is ${what}, which JSON can't hold.`, {
      code: "VALIDATION_ERROR",
    });
  }
}
