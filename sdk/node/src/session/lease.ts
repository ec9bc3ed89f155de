import type { CancelReason } from "../errors.js";
import type { Stage } from "../generated/perdure/v1/pipeline.js";
import type { Failure, NewChunk, Result, Task } from "../generated/perdure/v1/worker_service.js";
import { InternalErrorCounter } from "../rpc/status.js";
import { PendingNotes } from "./notes.js";

/** How long an attempt runs before heartbeats include it, so that a short attempt costs no heartbeat. */
const QUIET_MS = 150;

/** Spawned stages that the server has yet to store. */
export interface Spawn {
  id: number;
  stages: Stage[];
}

/** One attempt, as the session's thread sees it. Times are milliseconds of the monotonic clock. */
export class Lease {
  readonly token: string;
  readonly handler: string;
  /** Names the attempt's stage and run in warnings. */
  readonly place: string;
  readonly periodMs: number;
  readonly notes = new PendingNotes();
  readonly spawns: Spawn[] = [];

  /** Heartbeats leave this lease out until this time. */
  quietUntil: number;
  /** When a heartbeat last carried this lease's notes. */
  notesSentAt = 0;
  renewAt: number;
  expiresAt: number;

  /** False once the lease is lost, so that renewing it would be pointless. */
  renewable = true;
  /** False once the server has said that it ended the attempt. */
  held = true;
  stopReason: CancelReason | undefined;
  /** If set, this failure is reported in place of the stopped handler's own outcome. */
  refusal: Failure | undefined;

  /**
   * Set once the handler has ended, or its stage is to be handed back. Its notes are added only when the
   * result is sent, since a heartbeat may deliver them before then.
   */
  result: Result | undefined;
  resultBytes = 0;
  reporting = false;
  /** A report that included this result was refused, so the result now goes in a report of its own. */
  reportsAlone = false;
  /**
   * If a proxy refuses the result as too large, `holdMs` is the current delay before it is sent again, and
   * `reportAt` is when that delay ends. Both are 0 until the first refusal.
   */
  holdMs = 0;
  reportAt = 0;
  readonly reportErrors = new InternalErrorCounter();

  /**
   * When the attempt times out. The worker enforces both timeouts itself, since the server may be
   * unreachable.
   */
  readonly #timeoutAt: number;
  readonly #progressLimitMs: number;
  #progressedAt: number;

  constructor(task: Task, now: number) {
    this.token = task.leaseToken;
    this.handler = task.handler;
    this.place = `stage '${task.stage}' of run ${task.runId}`;

    this.periodMs = task.leaseSeconds * 1000;
    const limitMs = Math.min(task.timeoutSeconds ?? Infinity, task.progressTimeoutSeconds ?? Infinity) * 1000;
    this.quietUntil = now + Math.min(QUIET_MS, this.periodMs / 3, limitMs / 4);
    this.expiresAt = now + this.periodMs;

    this.#timeoutAt = now + (task.timeoutSeconds ?? Infinity) * 1000;
    this.#progressLimitMs = (task.progressTimeoutSeconds ?? Infinity) * 1000;
    this.#progressedAt = now;

    // The server times out an attempt only after its lease has been renewed, so with a short timeout the
    // first renewal is sent early.
    this.renewAt = limitMs < this.periodMs ? this.quietUntil : now + this.periodMs / 3;
  }

  /** Whether the handler is running and has not been told to stop. */
  get active(): boolean {
    return this.result === undefined && this.stopReason === undefined;
  }

  /**
   * Whether the server may be waiting for the handler to stop: the handler is still running, and either the
   * server has ended the attempt but still renews its lease, or the attempt has timed out locally.
   */
  get awaited(): boolean {
    return this.result === undefined && this.renewable && (!this.held || this.stopReason === "TIMEOUT");
  }

  /** Returns the failure's message if the timeout or the progress timeout has passed. */
  overrun(now: number): string | undefined {
    if (now >= this.#timeoutAt) return "The attempt ran past its timeout.";
    if (now >= this.#progressedAt + this.#progressLimitMs) return "The attempt saved no progress in time.";
    return undefined;
  }

  extend(sentAt: number, leaseSeconds: number): void {
    this.expiresAt = Math.max(this.expiresAt, sentAt + leaseSeconds * 1000);
    this.renewAt = Math.max(this.renewAt, sentAt + (leaseSeconds * 1000) / 3);
  }

  /** Queues progress, and restarts the progress timeout. */
  saveProgress(json: string): void {
    this.#progressedAt = performance.now();
    this.notes.work.addProgress(json, this.spawns.length);
  }

  /** Queues a chunk. A reader may be waiting for it, so the lease's quiet time ends. */
  addChunk(chunk: NewChunk): void {
    this.quietUntil = 0;
    this.notes.work.addChunk(chunk);
  }
}
