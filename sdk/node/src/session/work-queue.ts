import type { NewChunk } from "../generated/perdure/v1/worker_service.js";
import { type Backlog, weightOf } from "./backlog.js";

/** The most weight of one attempt's chunks that a request carries, unless one chunk alone has more. */
const BATCH_WEIGHT = 256 * 1024;

/** Saved progress, with the number of chunks and of spawns that came before it. */
interface Progress {
  json: string;
  chunksBefore: number;
  spawnsBefore: number;
}

/** Some chunks, and the progress that directly follows them, if any. */
export interface Work {
  chunksBefore: number;
  chunks: NewChunk[];
  progress: Progress | undefined;
}

/**
 * An attempt's unacknowledged chunks and progress. Progress keeps its place among the chunks, because a retry
 * withdraws those that the server got after it. It also waits until the earlier spawns are stored, because a
 * retry that resumed from it would skip them.
 */
export class WorkQueue {
  /** Set before the first chunk is added. */
  backlog: Backlog | undefined;

  readonly #chunks: NewChunk[] = [];
  #deliveredChunks = 0;
  #storedSpawns = 0;
  /**
   * The oldest progress and the newest. If only the newest were kept, none would ever be sent for a handler
   * that stays ahead of the server.
   */
  #progress: Progress[] = [];

  /** How many chunks the attempt has emitted. */
  get emitted(): number {
    return this.#deliveredChunks + this.#chunks.length;
  }

  /** Whether anything may be sent now. */
  get sendable(): boolean {
    const [oldest] = this.#progress;
    if (!oldest) return this.#chunks.length > 0;
    return oldest.chunksBefore > this.#deliveredChunks || this.#isReady(oldest);
  }

  /** Whether the next batch has every chunk. */
  get fitsInOneBatch(): boolean {
    return this.#chunks.length === 0 || this.peek().chunks.length === this.#chunks.length;
  }

  addChunk(chunk: NewChunk): void {
    this.#chunks.push(chunk);
  }

  addProgress(json: string, unstoredSpawns: number): void {
    const progress = { json, chunksBefore: this.emitted, spawnsBefore: this.#storedSpawns + unstoredSpawns };
    this.#progress = [...this.#progress.slice(0, 1), progress];
  }

  noteStoredSpawn(): void {
    this.#storedSpawns++;
  }

  /** Releases the handler if it waits for room, and drops progress whose spawns will now never be sent. */
  stop(): void {
    this.backlog?.close();
    this.#progress = this.#progress.filter((progress) => this.#isReady(progress));
  }

  /** Returns the next batch, which stays pending until it is passed to `acknowledge`. */
  peek(): Work {
    const chunksBefore = this.#deliveredChunks;
    let end = chunksBefore;
    let weight = 0;
    for (const chunk of this.#chunks) {
      weight += weightOf(chunk);
      if (weight > BATCH_WEIGHT && end > chunksBefore) break;
      end++;
    }

    const reached = this.#progress.filter((each) => each.chunksBefore <= end);
    const progress = reached.findLast((each) => this.#isReady(each));
    end = (progress ?? reached[0])?.chunksBefore ?? end;
    return { chunksBefore, chunks: this.#chunks.slice(0, end - chunksBefore), progress };
  }

  acknowledge({ chunks, progress }: Work): void {
    this.#chunks.splice(0, chunks.length);
    this.#deliveredChunks += chunks.length;
    this.backlog?.remove(chunks.reduce((sum, chunk) => sum + weightOf(chunk), 0));

    if (progress) this.#progress.splice(0, this.#progress.indexOf(progress) + 1);
    this.#progress = this.#progress.filter((each) => each.chunksBefore >= this.#deliveredChunks);
  }

  #isReady(progress: Progress): boolean {
    return progress.spawnsBefore <= this.#storedSpawns;
  }
}
