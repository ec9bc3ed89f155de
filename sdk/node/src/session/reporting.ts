import { setTimeout as sleep } from "node:timers/promises";
import { Failure, Result, type Task, Verdict } from "../generated/perdure/v1/worker_service.js";
import { BATCH_BYTES, RpcError, retryDelayMs, TooLargeForProxy } from "../rpc/status.js";
import type { Lease } from "./lease.js";
import type { LeaseTable } from "./lease-table.js";
import type { Outcome } from "./messages.js";
import { notesBytes } from "./notes.js";
import type { WorkerService } from "./service.js";

const MAX_REPORTS_IN_FLIGHT = 2;
const MAX_BATCH_RESULTS = 1000;
/**
 * A result that is too large for a proxy is sent again after a pause, which doubles up to LONGEST_HOLD_MS.
 */
const FIRST_HOLD_MS = 1000;
const LONGEST_HOLD_MS = 30_000;

/** A result or a spawn of this size still fits in a request, with a batch of the attempt's notes. */
export const MAX_RESULT_BYTES = 26 * 1024 * 1024;

/** The failure for a result or a spawn that is over {@link MAX_RESULT_BYTES}. */
export function tooLarge(subject: string, bytes: number): Failure {
  const message = `${subject} is ${bytes} bytes, and the limit is ${MAX_RESULT_BYTES}.`;
  return Failure.create({ code: "PAYLOAD_TOO_LARGE", message });
}

/** Sends results in batches until they are answered, and asks for new tasks in the same call. */
export class Reporter {
  readonly #table: LeaseTable;
  readonly #service: WorkerService;
  readonly #warn: (text: string) => void;
  readonly #onChange: () => void;
  #inFlight = 0;
  #failures = 0;

  constructor(table: LeaseTable, service: WorkerService, warn: (text: string) => void, onChange: () => void) {
    this.#table = table;
    this.#service = service;
    this.#warn = warn;
    this.#onChange = onChange;
  }

  /**
   * Records a handler's outcome, or discards it if the handler was told to stop. The signal that begins a
   * drain often kills the handler's subprocesses too, so an unexpected error during a drain hands the stage
   * back.
   */
  accept(lease: Lease, { isUnexpected, ...outcome }: Outcome): void {
    if (lease.result) return;

    if (lease.refusal) this.#store(lease, { failure: lease.refusal });
    else if (lease.stopReason || (isUnexpected && this.#table.draining)) this.#table.release(lease);
    else this.#store(lease, outcome);
  }

  /**
   * Sends the results that are ready. Results that hand a stage back unfinished wait until `mayHandBack` is
   * true.
   */
  advance(mayHandBack: boolean): void {
    while (this.#inFlight < MAX_REPORTS_IN_FLIGHT) {
      const batch = this.#takeBatch(mayHandBack);
      if (batch.size === 0) return;
      void this.#send(batch);
    }
  }

  /**
   * Sets the lease's result. A result that cannot be sent becomes a failure here, so that it cannot break a
   * batch.
   */
  #store(lease: Lease, outcome: Outcome): void {
    // No more spawns are sent, so progress that waits for one would hold up later chunks, and the report.
    lease.notes.work.stop();

    const bare = Result.create({ leaseToken: lease.token });
    const result = { ...bare, ...outcome };
    try {
      const bytes = Result.encode(result).finish().length;
      const fits = bytes <= MAX_RESULT_BYTES;
      lease.result = fits ? result : { ...bare, failure: tooLarge("The result", bytes) };
      lease.resultBytes = fits ? bytes : 0;
    } catch (error) {
      const message = `The result can't be sent: ${error}`;
      lease.result = { ...bare, failure: Failure.create({ code: "VALIDATION_ERROR", message }) };
    }
  }

  #takeBatch(mayHandBack: boolean): Map<Lease, Result> {
    const batch = new Map<Lease, Result>();
    const now = performance.now();
    let bytes = 0;

    for (const lease of this.#table.leases.values()) {
      if (!lease.result || lease.reporting || now < lease.reportAt) continue;
      if (lease.reportsAlone && batch.size > 0) continue;
      if (lease.result.released && !mayHandBack) continue;
      // If the notes do not fit in the report, heartbeats must first deliver them, a batch at a time.
      if (lease.renewable && !lease.notes.fitInOneBatch) continue;

      const notes = lease.notes.forResult();
      bytes += lease.resultBytes + (notes ? notesBytes(notes) : 0);
      if (batch.size > 0 && (bytes > BATCH_BYTES || batch.size === MAX_BATCH_RESULTS)) break;

      lease.reporting = true;
      batch.set(lease, { ...lease.result, notes });
      if (lease.reportsAlone) break;
    }
    return batch;
  }

  async #send(batch: Map<Lease, Result>): Promise<void> {
    const leases = [...batch.keys()];
    const request = this.#table.request(0);
    // After a failed report, the next report asks for no tasks, in case the request for tasks was the part
    // that the server refused.
    const asks = !!request.maxTasks && this.#failures === 0;
    // The slots are reserved even if no tasks are asked for, as they are not free until the report is
    // answered.
    this.#table.reserve(request);
    this.#inFlight++;

    let tasks: Task[] = [];
    try {
      const response = await this.#service.report({
        results: [...batch.values()],
        lease: asks ? request : undefined,
      });
      tasks = response.tasks;
      this.#failures = 0;

      for (const [index, lease] of leases.entries()) {
        this.#table.leases.delete(lease.token);
        const answer = response.answers[index];
        if (answer?.verdict === Verdict.INVALID) {
          this.#warn(`The server refused a result of handler '${lease.handler}': ${answer.message}`);
        }
      }
    } catch (error) {
      this.#noteFailure(leases, error);
    }

    this.#table.admit(request, tasks);
    if (this.#failures > 0) await sleep(retryDelayMs(this.#failures));
    this.#inFlight--;
    this.#onChange();
  }

  /**
   * Handles a failed report. A result is dropped only if the server itself keeps failing on a report that
   * contains no other result.
   */
  #noteFailure(leases: Lease[], error: unknown): void {
    if (!(error instanceof TooLargeForProxy)) {
      this.#service.warnOfFailure(error);
      this.#failures++;
    }

    for (const lease of leases) {
      lease.reporting = false;
      if (error instanceof RpcError && error.transient) continue;

      if (leases.length > 1) lease.reportsAlone = true;
      else if (error instanceof TooLargeForProxy) this.#hold(lease, error);
      else if (lease.reportErrors.isExhaustedBy(error)) this.#table.giveUp(lease);
    }
  }

  /**
   * Schedules another try for a result that a proxy refused as too large. The lease is renewed meanwhile. If
   * the server has ended the attempt, it would not accept the result, so the stage is handed back instead.
   */
  #hold(lease: Lease, refusal: TooLargeForProxy): void {
    if (!lease.held) {
      lease.result = undefined;
      lease.resultBytes = 0;
      this.#table.release(lease);
      return;
    }

    this.#warn(`The result of ${lease.place} is held until it can be delivered. ${refusal.details}`);
    lease.holdMs = Math.min(2 * lease.holdMs || FIRST_HOLD_MS, LONGEST_HOLD_MS);
    lease.reportAt = performance.now() + lease.holdMs;
  }
}
