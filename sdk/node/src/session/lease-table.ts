import { randomUUID } from "node:crypto";
import type { CancelReason } from "../errors.js";
import { type LeaseRequest, Result, type Task } from "../generated/perdure/v1/worker_service.js";
import { Lease } from "./lease.js";
import type { FromSession, SessionSettings } from "./messages.js";

/** The leases that the worker holds, and the slots that are free for more. */
export class LeaseTable {
  readonly leases = new Map<string, Lease>();
  draining = false;

  readonly #settings: SessionSettings;
  readonly #send: (message: FromSession) => void;
  readonly #sessionId = randomUUID();
  /** The requests for tasks that are in flight. Each request reserves the slots that it asked to fill. */
  readonly #reservations = new Set<LeaseRequest>();

  constructor(settings: SessionSettings, send: (message: FromSession) => void) {
    this.#settings = settings;
    this.#send = send;
  }

  /** Whether the worker holds no lease, and no request in flight can bring one. */
  get idle(): boolean {
    return this.leases.size === 0 && this.#reservations.size === 0;
  }

  /** Makes a request for tasks to fill every slot that is neither in use nor reserved. */
  request(waitSeconds: number): LeaseRequest {
    const held = [...this.leases.values()].filter((lease) => !lease.reporting);
    let room = this.draining ? 0 : this.#settings.slots - held.length;
    for (const reservation of this.#reservations) room -= reservation.maxTasks ?? 0;
    room = Math.max(room, 0);

    const handlers = this.#settings.offers.map((offer, index) => {
      if (offer.maxTasks === undefined) return offer;

      let own = offer.maxTasks - held.filter((lease) => lease.handler === offer.name).length;
      for (const reservation of this.#reservations) own -= reservation.handlers[index]?.maxTasks ?? 0;
      return { ...offer, maxTasks: Math.max(Math.min(own, room), 0) };
    });

    return {
      workerId: this.#settings.workerId,
      sessionId: this.#sessionId,
      handlers: this.draining ? [] : handlers,
      queues: [...this.#settings.queues, this.#settings.ownQueue],
      maxTasks: room,
      waitSeconds,
      codeId: "",
      sharesContexts: true,
      heldTasks: held.length,
    };
  }

  reserve(request: LeaseRequest): void {
    this.#reservations.add(request);
  }

  /** Ends a request's reservation, and starts the tasks that the request brought. */
  admit(request: LeaseRequest, tasks: Task[]): void {
    this.#reservations.delete(request);
    if (tasks.length === 0) return;

    const now = performance.now();
    for (const task of tasks) {
      const lease = new Lease(task, now);
      this.leases.set(lease.token, lease);
      if (this.draining) this.release(lease);

      const source = task.sameContext === undefined ? undefined : tasks[task.sameContext];
      if (source) {
        task.valuesJson = source.valuesJson;
        task.secretsJson = source.secretsJson;
        task.deletedSecrets = source.deletedSecrets;
      }
    }
    if (!this.draining) this.#send({ kind: "tasks", tasks });
  }

  /** Tells a handler to stop. The attempt keeps its slot until the handler has really ended. */
  stop(lease: Lease, reason: CancelReason): void {
    if (!lease.active) return;

    lease.stopReason = reason;
    lease.notes.work.stop();
    this.#send({ kind: "stop", token: lease.token, reason });
  }

  /**
   * Tells the handler to stop, and stops renewing its lease, so that a handler that ignores its signal cannot
   * keep the stage.
   */
  lose(lease: Lease): void {
    lease.renewable = false;
    this.stop(lease, "LEASE_LOST");
  }

  /**
   * Abandons an attempt whose calls keep failing with INTERNAL. Its lease expires, and its stage is offered
   * again.
   */
  giveUp(lease: Lease): void {
    const text = `Gave up an attempt of handler '${lease.handler}', since the server keeps failing at it.`;
    this.#send({ kind: "warning", text });

    if (lease.result) this.leases.delete(lease.token);
    else this.lose(lease);
  }

  /** Hands a stage back unfinished. */
  release(lease: Lease): void {
    lease.notes.work.stop();
    lease.result ??= Result.create({ leaseToken: lease.token, released: {} });
  }
}
