import { isDeepStrictEqual } from "node:util";
import { Failure } from "../errors.js";
import { ContextPatch, type Task } from "../generated/perdure/v1/worker_service.js";
import { decode, encode } from "../json.js";
import type { Values } from "./context.js";

const MAX_CONTEXT_BYTES = 1024 * 1024;
const MAX_ANNOUNCED_BYTES = 4 * 1024 * 1024;

/**
 * A task's context values, which stay JSON text until they are read. Only the keys that the handler writes or
 * edits in place are sent back to the server.
 */
export class TrackedValues implements Values {
  readonly #task: Task;
  readonly #announce: (json: string) => void;
  /** The handler's writes: the JSON of each written key, or undefined for a deleted key. */
  readonly #written = new Map<string, string | undefined>();
  /** The objects that the handler has read or set, which it may still edit in place. */
  readonly #shared = new Map<string, object>();
  readonly #madeSecret = new Set<string>();
  /** The JSON of the secrets that the server has been told to mask. */
  readonly #announced = new Set<string>();
  #announcedBytes = 0;

  constructor(task: Task, announce: (json: string) => void) {
    this.#task = task;
    this.#announce = announce;
  }

  get(key: string): unknown {
    const json = this.#json(key);
    if (json === undefined) return undefined;

    const value = this.#shared.get(key) ?? decode(json);
    this.#share(key, value);
    return value;
  }

  has(key: string): boolean {
    return this.#json(key) !== undefined;
  }

  keys(): string[] {
    const { valuesJson, secretsJson } = this.#task;
    const keys = new Set([...valuesJson.keys(), ...secretsJson.keys(), ...this.#written.keys()]);
    return [...keys].filter((key) => this.has(key));
  }

  set(key: string, value: unknown): void {
    const json = encode(value, `values.${key}`, MAX_CONTEXT_BYTES);
    if (this.#isSecret(key)) this.#mask(json);
    this.#written.set(key, json);
    this.#share(key, value);
  }

  setSecret(key: string, value: unknown): void {
    this.#madeSecret.add(key);
    this.set(key, value);
  }

  delete(key: string): void {
    this.#written.set(key, undefined);
    this.#shared.delete(key);
  }

  /** Tells the server to mask the secrets that were edited in place. Call it before sending any text. */
  maskEdits(): void {
    for (const key of this.#shared.keys()) {
      try {
        if (this.#isSecret(key)) this.#keepEdit(key);
      } catch {
        // The handler may be partway through the edit. If the value still cannot be encoded when the attempt
        // ends, `patch` throws.
      }
    }
  }

  /**
   * Returns the handler's writes and in-place edits, or undefined if there were none. Throws a Failure if an
   * edited value can't be encoded.
   */
  patch(): ContextPatch | undefined {
    for (const key of this.#shared.keys()) this.#keepEdit(key);
    if (this.#written.size === 0) return undefined;

    const patch = ContextPatch.create();
    for (const [key, json] of this.#written) {
      if (json === undefined) patch.deleted.push(key);
      else (this.#isSecret(key) ? patch.secretsJson : patch.valuesJson).set(key, json);
    }
    return patch;
  }

  #share(key: string, value: unknown): void {
    if (typeof value === "object" && value !== null) this.#shared.set(key, value);
    else this.#shared.delete(key);
  }

  /**
   * Records the key as written if the handler has edited its object in place. It compares values rather than
   * text, so that a `1.0` that was only read is not written back as `1`.
   */
  #keepEdit(key: string): void {
    const value = this.#shared.get(key);
    if (!isDeepStrictEqual(value, decode(this.#json(key) ?? "null"))) this.set(key, value);
  }

  #json(key: string): string | undefined {
    if (this.#written.has(key)) return this.#written.get(key);
    return this.#task.valuesJson.get(key) ?? this.#task.secretsJson.get(key);
  }

  #isSecret(key: string): boolean {
    const { secretsJson, deletedSecrets } = this.#task;
    return this.#madeSecret.has(key) || secretsJson.has(key) || deletedSecrets.includes(key);
  }

  #mask(json: string): void {
    if (this.#announced.has(json)) return;

    const bytes = this.#announcedBytes + Buffer.byteLength(json);
    if (bytes > MAX_ANNOUNCED_BYTES) {
      throw new Failure(
        `The attempt's secrets are ${bytes} bytes, and the limit is ${MAX_ANNOUNCED_BYTES}.`,
        {
          code: "PAYLOAD_TOO_LARGE",
        },
      );
    }
    this.#announcedBytes = bytes;
    this.#announced.add(json);
    this.#announce(json);
  }
}
