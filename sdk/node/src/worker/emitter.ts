import { Failure } from "../errors.js";
import { encode } from "../json.js";
import { Backlog, weightOf } from "../session/backlog.js";
import type { AttemptEvent } from "../session/messages.js";

const MIB = 1024 * 1024;
const MAX_CHUNK_BYTES = 256 * 1024;
const MAX_CHUNKS = 1_000_000;
const MAX_EMITTED_BYTES = 256 * MIB;
const NAME = /^(?!\s*$)[^\p{Cc}\p{Cs}]{1,255}$/u;

/** While this much is unsent, the promise of an emit is pending. */
const PAUSE_WEIGHT = 4 * MIB;
/** While this much is unsent, an emit blocks the thread. Only a handler that does not await gets so far. */
const BLOCK_WEIGHT = 16 * MIB;

const HAS_ROOM = Promise.resolve();

/** Checks an attempt's chunks, passes them to the session's thread, and slows a handler that is too fast. */
export class Emitter {
  readonly #send: (event: AttemptEvent) => void;
  readonly #backlog = new Backlog();
  /** Rejects once the attempt has been stopped or has ended. */
  readonly #refusal: Promise<never>;
  #refuse!: (reason: unknown) => void;
  #room: Promise<void> | undefined;
  #count = 0;
  #bytes = 0;

  constructor(send: (event: AttemptEvent) => void) {
    this.#send = send;
    this.#refusal = ignorable(
      new Promise((_, reject) => {
        this.#refuse = reject;
      }),
    );
    send({ kind: "backlog", memory: this.#backlog.memory });
  }

  /** See `Context.emit`. */
  emit(value: unknown, stream: string): Promise<void> {
    if (typeof stream !== "string" || !NAME.test(stream)) {
      const message = "A stream's name must have 1 to 255 characters, and no control character.";
      throw new Failure(message, { code: "VALIDATION_ERROR" });
    }
    const chunk = { stream, valueJson: encode(value, "chunk", MAX_CHUNK_BYTES), entry: 0 };
    this.#countTowardsLimits(Buffer.byteLength(chunk.valueJson));

    this.#backlog.blockUntilBelow(BLOCK_WEIGHT);
    if (this.#backlog.closed) return this.#refusal;

    this.#backlog.add(weightOf(chunk));
    this.#send({ kind: "chunk", chunk });
    if (this.#backlog.weight < PAUSE_WEIGHT) return HAS_ROOM;

    this.#room ??= ignorable(this.#untilRoom());
    return this.#room;
  }

  /** Makes the emits that wait, and all later ones, reject with this reason. */
  close(reason: unknown): void {
    this.#backlog.close();
    this.#refuse(reason);
  }

  #countTowardsLimits(bytes: number): void {
    if (this.#count === MAX_CHUNKS || this.#bytes + bytes > MAX_EMITTED_BYTES) {
      const message = `An attempt may emit ${MAX_CHUNKS} chunks, and ${MAX_EMITTED_BYTES} bytes in all.`;
      throw new Failure(message, { code: "PAYLOAD_TOO_LARGE" });
    }
    this.#count++;
    this.#bytes += bytes;
  }

  async #untilRoom(): Promise<void> {
    await this.#backlog.untilBelow(PAUSE_WEIGHT);
    this.#room = undefined;
    if (this.#backlog.closed) await this.#refusal;
  }
}

/** Keeps a promise from counting as an unhandled rejection if the handler does not await it. */
function ignorable<Value>(promise: Promise<Value>): Promise<Value> {
  promise.catch(() => {});
  return promise;
}
