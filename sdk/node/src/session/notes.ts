import type { LogLine, Notes } from "../generated/perdure/v1/worker_service.js";
import { weightOf } from "./backlog.js";
import { type Work, WorkQueue } from "./work-queue.js";

/** The most bytes of one attempt's log lines that a request carries. */
const MAX_LOG_BYTES = 192 * 1024;

const LINE_OVERHEAD_BYTES = 32;

/** The part of an attempt's pending notes that one request carries. */
export interface NotesBatch {
  notes: Notes;
  work: Work;
}

/** Returns the size of the notes in a request, rounded up a little. */
export function notesBytes({ logs, chunks, progressJson, secretsJson }: Notes): number {
  const texts = [progressJson, ...secretsJson];
  return (
    logs.reduce((sum, line) => sum + lineBytes(line), 0) +
    chunks.reduce((sum, chunk) => sum + weightOf(chunk), 0) +
    texts.reduce((sum, text) => sum + Buffer.byteLength(text), 0)
  );
}

function lineBytes(line: LogLine): number {
  return Buffer.byteLength(line.message) + LINE_OVERHEAD_BYTES;
}

/**
 * An attempt's log lines, chunks, progress and new secrets that the server has not yet acknowledged. The
 * handlers' thread limits their number and size. Every batch carries all the pending secrets, so no text
 * reaches the server before a secret that it contains.
 */
export class PendingNotes {
  readonly work = new WorkQueue();
  readonly #lines: LogLine[] = [];
  readonly #secrets = new Set<string>();
  #logBytes = 0;

  /** Whether there is nothing that may be sent now. */
  get empty(): boolean {
    return this.#lines.length === 0 && this.#secrets.size === 0 && !this.work.sendable;
  }

  get fitInOneBatch(): boolean {
    return this.#logBytes <= MAX_LOG_BYTES && this.work.fitsInOneBatch;
  }

  get secrets(): string[] {
    return [...this.#secrets];
  }

  addLine(line: LogLine): void {
    this.#lines.push(line);
    this.#logBytes += lineBytes(line);
  }

  addSecret(json: string): void {
    this.#secrets.add(json);
  }

  /** Returns the next batch, which stays pending until it is passed to `acknowledge`. */
  peek(): NotesBatch {
    const logs = [];
    let bytes = 0;
    for (const line of this.#lines) {
      bytes += lineBytes(line);
      if (bytes > MAX_LOG_BYTES) break;
      logs.push(line);
    }

    const work = this.work.peek();
    const notes = {
      logs,
      secretsJson: this.secrets,
      chunks: work.chunks,
      chunksBefore: work.progress || this.work.emitted > 0 ? work.chunksBefore : undefined,
      progressJson: work.progress?.json ?? "",
    };
    return { notes, work };
  }

  /**
   * Returns the notes that go with the attempt's result. If heartbeats have failed to deliver some chunks, it
   * counts them as sent. The server then finds them missing and runs the stage again, rather than accept a
   * result whose stream has a gap.
   */
  forResult(): Notes | undefined {
    if (this.empty && this.work.emitted === 0) return undefined;

    const { notes } = this.peek();
    if (this.work.fitsInOneBatch) return notes;
    return { ...notes, chunks: [], progressJson: "", chunksBefore: this.work.emitted };
  }

  acknowledge({ notes, work }: NotesBatch): void {
    for (const line of this.#lines.splice(0, notes.logs.length)) this.#logBytes -= lineBytes(line);
    for (const secret of notes.secretsJson) this.#secrets.delete(secret);
    this.work.acknowledge(work);
  }
}
