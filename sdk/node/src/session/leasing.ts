import { setTimeout as sleep } from "node:timers/promises";
import type { LeaseRequest, Task } from "../generated/perdure/v1/worker_service.js";
import { RpcError, retryDelayMs } from "../rpc/status.js";
import type { LeaseTable } from "./lease-table.js";
import type { WorkerService } from "./service.js";

const WAIT_SECONDS = 20;
const REFUSED_PAUSE_MS = 1000;

/** Keeps one Lease call waiting at the server while the worker has a free slot. */
export class Leaser {
  readonly #table: LeaseTable;
  readonly #service: WorkerService;
  readonly #onChange: () => void;
  #waiting: LeaseRequest | undefined;
  #busy = false;
  #announcing = false;
  #askedAt = 0;
  #failures = 0;

  constructor(table: LeaseTable, service: WorkerService, onChange: () => void) {
    this.#table = table;
    this.#service = service;
    this.#onChange = onChange;
  }

  /** Whether a Lease call is waiting at the server. */
  get isWaiting(): boolean {
    return this.#waiting !== undefined;
  }

  /** Asks for tasks to fill any slots that have become free. */
  advance(): void {
    if (this.#waiting) {
      if (this.#isOutdated(this.#waiting)) void this.#announce();
      return;
    }
    if (this.#busy || this.#announcing) return;

    const request = this.#table.request(WAIT_SECONDS);
    if (request.maxTasks) void this.#wait(request);
    else if (this.#isOverdue()) void this.#announce();
  }

  /**
   * Whether the waiting call must be ended: a drain has begun, or the call leaves out a handler that now has
   * a free slot.
   */
  #isOutdated(waiting: LeaseRequest): boolean {
    if (this.#table.draining) return true;
    if (!waiting.handlers.some((offer) => offer.maxTasks === 0)) return false;

    const { handlers } = this.#table.request(0);
    return waiting.handlers.some((offer, index) => offer.maxTasks === 0 && handlers[index]?.maxTasks);
  }

  /** Whether it is time for a worker with no free slot to tell the server that it is still alive. */
  #isOverdue(): boolean {
    const [lease] = this.#table.leases.values();
    if (!lease || this.#table.draining) return false;
    return performance.now() - this.#askedAt > lease.periodMs / 3;
  }

  async #wait(request: LeaseRequest): Promise<void> {
    this.#busy = true;
    this.#waiting = request;
    this.#table.reserve(request);

    let tasks: Task[] = [];
    let pauseMs = 0;
    try {
      tasks = await this.#service.lease(request);
      this.#failures = 0;
    } catch (error) {
      this.#service.warnOfFailure(error);
      const transient = error instanceof RpcError && error.transient;
      pauseMs = transient ? retryDelayMs(this.#failures++) : REFUSED_PAUSE_MS;
    }

    this.#waiting = undefined;
    this.#askedAt = performance.now();
    this.#table.admit(request, tasks);
    if (pauseMs) await sleep(pauseMs);
    this.#busy = false;
    this.#onChange();
  }

  /**
   * Sends a Lease call that asks for no tasks. That shows the server that the worker is alive, and ends the
   * worker's waiting call.
   */
  async #announce(): Promise<void> {
    if (this.#announcing) return;

    this.#announcing = true;
    this.#askedAt = performance.now();
    try {
      await this.#service.lease({ ...this.#table.request(0), maxTasks: 0 });
    } catch (error) {
      this.#service.warnOfFailure(error);
    }
    this.#announcing = false;
    if (!this.#waiting) this.#onChange();
  }
}
