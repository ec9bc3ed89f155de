import type { CancelReason } from "../errors.js";
import { AttemptOutcome } from "../generated/perdure/v1/run.js";
import { Failure, type LeaseState } from "../generated/perdure/v1/worker_service.js";
import { BATCH_BYTES, retryDelayMs } from "../rpc/status.js";
import type { Lease } from "./lease.js";
import type { LeaseTable } from "./lease-table.js";
import { type NotesBatch, notesBytes } from "./notes.js";
import type { WorkerService } from "./service.js";

const WATCH_SECONDS = 20;
const WATCH_TIMEOUT_MS = 35_000;
const MIN_WATCH_INTERVAL_MS = 200;
const MIN_RENEWAL_TIMEOUT_MS = 1000;

const REASONS: Partial<Record<AttemptOutcome, CancelReason>> = {
  [AttemptOutcome.CANCELLED]: "CANCELLED",
  [AttemptOutcome.SKIPPED]: "SKIPPED",
  [AttemptOutcome.RESET]: "RERUN",
  [AttemptOutcome.TIMED_OUT]: "TIMEOUT",
  [AttemptOutcome.FAILED]: "REFUSED",
};

/** Chooses the notes for one heartbeat. Leases take turns, so that one flood cannot hold up the others. */
function nextBatches(leases: Lease[]): Map<Lease, NotesBatch> {
  const waiting = leases.filter((lease) => !lease.notes.empty && !lease.reporting);
  const batches = new Map<Lease, NotesBatch>();
  let bytes = 0;

  for (const lease of waiting.sort((a, b) => a.notesSentAt - b.notesSentAt)) {
    const batch = lease.notes.peek();
    bytes += notesBytes(batch.notes);
    if (bytes > BATCH_BYTES && batches.size > 0) break;

    batches.set(lease, batch);
    lease.notesSentAt = performance.now();
  }
  return batches;
}

/**
 * Keeps leases alive, with two kinds of Heartbeat. A renewal carries notes (log lines, chunks, progress and
 * new secrets) and is answered at once, so it confirms that the lease is held. A watch carries no notes and
 * waits at the server to learn of a cancellation, so it can be replaced by a new watch at any time.
 */
export class Renewer {
  readonly #table: LeaseTable;
  readonly #service: WorkerService;
  #renewing = false;
  #failures = 0;
  #pausedUntil = 0;
  #watch: { leases: Set<Lease>; controller: AbortController } | undefined;
  #watchedAt = -Infinity;

  constructor(table: LeaseTable, service: WorkerService) {
    this.#table = table;
    this.#service = service;
  }

  /** Enforces timeouts, and sends the heartbeats that are due. Call it often. */
  tick(): void {
    const now = performance.now();
    const held = [...this.#table.leases.values()];

    for (const lease of held) {
      if (lease.active && now >= lease.expiresAt) this.#table.lose(lease);
      if (lease.active) this.#enforceLimits(lease, now);
    }
    if (now < this.#pausedUntil) return;

    const leases = held.filter((lease) => lease.renewable && now >= lease.quietUntil);
    const isDue = (lease: Lease) => now >= lease.renewAt || !(lease.notes.empty || lease.reporting);
    if (!this.#renewing && leases.some(isDue)) void this.#renew(leases);

    // An attempt that has timed out locally is watched too, because the server times out an attempt only once
    // a heartbeat has included its lease.
    const watched = leases.filter((lease) => lease.held && !lease.result);
    const isUnwatched = (lease: Lease) => !this.#watch?.leases.has(lease);
    if (now - this.#watchedAt >= MIN_WATCH_INTERVAL_MS && watched.some(isUnwatched)) {
      void this.#startWatch(watched);
    }
  }

  #enforceLimits(lease: Lease, now: number): void {
    const message = lease.overrun(now);
    if (!message) return;

    lease.refusal = Failure.create({ code: "TIMEOUT", message });
    this.#table.stop(lease, "TIMEOUT");
  }

  async #renew(leases: Lease[]): Promise<void> {
    const batches = nextBatches(leases);
    const renewals = leases.map((lease) => ({ leaseToken: lease.token, notes: batches.get(lease)?.notes }));

    // Give up after a third of the lease period, so that there is still time to renew at another server if
    // this one has stopped answering.
    const timeoutMs = Math.max((leases[0]?.periodMs ?? 0) / 3, MIN_RENEWAL_TIMEOUT_MS);
    const sentAt = performance.now();
    this.#renewing = true;
    try {
      const states = await this.#service.heartbeat({ leases: renewals, waitSeconds: 0 }, timeoutMs);
      this.#failures = 0;
      leases.forEach((lease, index) => {
        const batch = batches.get(lease);
        if (batch) lease.notes.acknowledge(batch);
        this.#apply(lease, states[index], sentAt);
      });
    } catch (error) {
      this.#backOff(error);
      this.#dropWatch();
    }
    this.#renewing = false;

    // A backlog does not wait for the next tick.
    if (this.#failures === 0 && leases.some((lease) => !lease.notes.fitInOneBatch)) this.tick();
  }

  async #startWatch(leases: Lease[]): Promise<void> {
    this.#dropWatch();
    const controller = new AbortController();
    const sentAt = performance.now();
    this.#watch = { leases: new Set(leases), controller };
    this.#watchedAt = sentAt;

    const renewals = leases.map((lease) => ({ leaseToken: lease.token, notes: undefined }));
    const request = { leases: renewals, waitSeconds: WATCH_SECONDS };
    try {
      const states = await this.#service.heartbeat(request, WATCH_TIMEOUT_MS, controller.signal);
      for (const [index, lease] of leases.entries()) this.#apply(lease, states[index], sentAt);
    } catch (error) {
      if (!controller.signal.aborted) this.#backOff(error);
    }
    if (this.#watch?.controller === controller) this.#watch = undefined;
  }

  #dropWatch(): void {
    this.#watch?.controller.abort();
    this.#watch = undefined;
  }

  #apply(lease: Lease, state: LeaseState | undefined, sentAt: number): void {
    if (!state) return;

    // If `held` is false, the server has ended the attempt. If `leaseSeconds` is still above 0, a workflow or
    // a concurrency policy is waiting for the handler to stop, so keep renewing until it does.
    lease.held &&= state.held;
    if (state.leaseSeconds > 0) lease.extend(sentAt, state.leaseSeconds);
    else lease.renewable = false;

    if (!state.held) this.#table.stop(lease, REASONS[state.outcome] ?? "LEASE_LOST");
  }

  #backOff(error: unknown): void {
    this.#service.warnOfFailure(error);
    this.#pausedUntil = performance.now() + retryDelayMs(this.#failures++) / 2;
  }
}
