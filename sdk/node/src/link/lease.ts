import type { CancelReason } from "../errors.js";
import type { Stage } from "../generated/perdure/v1/pipeline.js";
import type { Failure, Result, Task } from "../generated/perdure/v1/worker_service.js";
import { Patience } from "../rpc/status.js";
import { PendingNotes } from "./notes.js";

/** An attempt that ends sooner than this costs no heartbeat. */
const QUIET_MS = 150;

/** Stages on their way to the server, and the progress that was saved after them. */
export interface Spawn {
  id: number;
  stages: Stage[];
  progressAfter?: string;
}

/** One attempt, as the link sees it. Times are milliseconds of the monotonic clock. */
export class Lease {
  readonly token: string;
  readonly handler: string;
  /** Its stage and run, for a message. */
  readonly place: string;
  readonly periodMs: number;
  readonly notes = new PendingNotes();
  readonly spawns: Spawn[] = [];

  /** From when heartbeats name it. */
  readonly quietUntil: number;
  renewAt: number;
  expiresAt: number;

  /** False once renewing it is of no use. */
  renewable = true;
  /** False once the server has said that it ended the attempt. */
  held = true;
  stopReason: CancelReason | undefined;
  /** Reported in place of whatever the stopped handler gives. */
  refusal: Failure | undefined;

  /** Set once the handler has ended. It lacks the notes, which heartbeats may still take. */
  result: Result | undefined;
  resultBytes = 0;
  reporting = false;
  /** A report that had its result was refused, so it goes in one of its own. */
  reportsAlone = false;
  /** While a proxy refuses its result for its size: the last pause, and when to offer it again. */
  holdMs = 0;
  reportAt = 0;
  readonly reportPatience = new Patience();

  /** The server keeps both limits as well, but it may be out of reach. */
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

    // Until its first renewal, the server takes a timeout for a lease that never arrived.
    this.renewAt = limitMs < this.periodMs ? this.quietUntil : now + this.periodMs / 3;
  }

  /** Its handler runs, and has not been told to stop. */
  get active(): boolean {
    return this.result === undefined && this.stopReason === undefined;
  }

  /** The server is waiting for the handler to stop, or will be once it has recorded the timeout. */
  get awaited(): boolean {
    return this.result === undefined && this.renewable && (!this.held || this.stopReason === "TIMEOUT");
  }

  /** Which limit has run out, if one has. */
  overrun(now: number): string | undefined {
    if (now >= this.#timeoutAt) return "The attempt ran past its timeout.";
    if (now >= this.#progressedAt + this.#progressLimitMs) return "The attempt saved no progress in time.";
    return undefined;
  }

  extend(sentAt: number, leaseSeconds: number): void {
    this.expiresAt = Math.max(this.expiresAt, sentAt + leaseSeconds * 1000);
    this.renewAt = Math.max(this.renewAt, sentAt + (leaseSeconds * 1000) / 3);
  }

  /** Progress waits behind earlier spawns, or a retry that resumed from it would skip them. */
  saveProgress(json: string): void {
    this.#progressedAt = performance.now();

    const lastSpawn = this.spawns.at(-1);
    if (lastSpawn) lastSpawn.progressAfter = json;
    else this.notes.setProgress(json);
  }
}
