/// <reference lib="es2024.sharedmemory" />
import type { NewChunk } from "../generated/perdure/v1/worker_service.js";

const CHUNK_OVERHEAD_BYTES = 128;
/** A wait looks at the backlog again after this long, even if nothing has woken it. */
const RECHECK_MS = 100;

const WEIGHT = 0;
const CLOSED = 1;

/** Estimates the memory that a chunk takes, which is also more than its size in a request. */
export function weightOf({ stream, valueJson }: NewChunk): number {
  return Buffer.byteLength(stream) + Buffer.byteLength(valueJson) + CHUNK_OVERHEAD_BYTES;
}

/**
 * The weight of an attempt's chunks that the server has yet to acknowledge. It is in memory that both threads
 * share, so that a handler which never yields to its event loop still sees it fall.
 */
export class Backlog {
  readonly #cells: Int32Array;

  constructor(readonly memory = new SharedArrayBuffer(2 * Int32Array.BYTES_PER_ELEMENT)) {
    this.#cells = new Int32Array(memory);
  }

  get weight(): number {
    return Atomics.load(this.#cells, WEIGHT);
  }

  /** Whether the attempt has been stopped, so that the backlog may never fall. */
  get closed(): boolean {
    return Atomics.load(this.#cells, CLOSED) === 1;
  }

  add(weight: number): void {
    Atomics.add(this.#cells, WEIGHT, weight);
  }

  remove(weight: number): void {
    Atomics.sub(this.#cells, WEIGHT, weight);
    Atomics.notify(this.#cells, WEIGHT);
  }

  close(): void {
    Atomics.store(this.#cells, CLOSED, 1);
    Atomics.notify(this.#cells, WEIGHT);
  }

  /** Resolves once the weight is below the limit, or the backlog is closed. */
  async untilBelow(limit: number): Promise<void> {
    for (let weight = this.weight; weight >= limit && !this.closed; weight = this.weight) {
      await Atomics.waitAsync(this.#cells, WEIGHT, weight, RECHECK_MS).value;
    }
  }

  /** Like `untilBelow`, but blocks the thread. */
  blockUntilBelow(limit: number): void {
    for (let weight = this.weight; weight >= limit && !this.closed; weight = this.weight) {
      Atomics.wait(this.#cells, WEIGHT, weight, RECHECK_MS);
    }
  }
}
