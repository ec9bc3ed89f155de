import { setTimeout as sleep } from "node:timers/promises";
import { AttemptRequests } from "./attempt-requests.js";
import { Backlog } from "./backlog.js";
import { LeaseTable } from "./lease-table.js";
import { Leaser } from "./leasing.js";
import type { FromSession, SessionSettings, ToSession } from "./messages.js";
import { Renewer } from "./renewing.js";
import { Reporter } from "./reporting.js";
import { WorkerService } from "./service.js";

const TICK_MS = 40;
const GATHER_MS = 1;

// Once the drain time is over, handlers get STOPPING_MS to stop, the server gets LAST_REPORT_MS to accept
// their results, and the process gets EXIT_MS to exit. Together these stay under 5 s.
const STOPPING_MS = 1000;
const LAST_REPORT_MS = 1500;
const EXIT_MS = 2000;

/**
 * The worker's side of the protocol: it leases, renews and reports. It runs on a thread of its own, so that a
 * handler that blocks the event loop cannot delay it.
 */
export class Session {
  readonly #drainSeconds: number;
  readonly #send: (message: FromSession) => void;
  readonly #table: LeaseTable;
  readonly #leaser: Leaser;
  readonly #renewer: Renewer;
  readonly #reporter: Reporter;
  readonly #requests: AttemptRequests;
  #ticking: NodeJS.Timeout | undefined;
  #gathering: NodeJS.Timeout | undefined;

  constructor(settings: SessionSettings, send: (message: FromSession) => void) {
    const warn = (text: string) => send({ kind: "warning", text });
    const advance = () => this.advance();
    const service = new WorkerService(settings.connection, warn);

    this.#drainSeconds = settings.drainSeconds;
    this.#send = send;
    this.#table = new LeaseTable(settings, send);
    this.#leaser = new Leaser(this.#table, service, advance);
    this.#renewer = new Renewer(this.#table, service);
    this.#reporter = new Reporter(this.#table, service, warn, advance);
    this.#requests = new AttemptRequests(this.#table, service, send);
  }

  /** Reports the results that are ready, and asks for tasks to fill the free slots. */
  advance(): void {
    clearTimeout(this.#gathering);
    this.#gathering = undefined;
    // During a drain, wait for this worker's own Lease call to end. Otherwise the server could answer that
    // call with the very stage that this worker is handing back.
    const mayHandBack = !(this.#table.draining && this.#leaser.isWaiting);
    this.#reporter.advance(mayHandBack);
    this.#leaser.advance();
    if (this.#table.leases.size > 0) this.#ticking ??= setTimeout(() => this.#tick(), TICK_MS);
  }

  /** Acts on a message from the handlers' thread. */
  receive(message: ToSession): void {
    if (message.kind === "drain") {
      void this.#drain(message.ownsProcess);
      return;
    }

    const lease = this.#table.leases.get(message.token);
    // The attempt may have been stopped before this thread knew of its backlog.
    if (message.kind === "backlog" && !lease?.active) new Backlog(message.memory).close();
    if (!lease) return;

    switch (message.kind) {
      case "log":
        lease.notes.addLine(message.line);
        break;
      case "secret":
        lease.notes.addSecret(message.json);
        break;
      case "progress":
        if (lease.active) lease.saveProgress(message.json);
        break;
      case "backlog":
        lease.notes.work.backlog = new Backlog(message.memory);
        break;
      case "chunk":
        if (!lease.result) lease.addChunk(message.chunk);
        break;
      case "url":
        void this.#requests.signUrl(lease, message.id, message.request);
        break;
      case "spawn":
        void this.#requests.spawn(lease, message);
        break;
      case "page":
        void this.#requests.readPage(lease, message.id, message.pageToken);
        break;
      case "outcome":
        this.#reporter.accept(lease, message.outcome);
        this.#gather();
        break;
    }
  }

  #tick(): void {
    this.#ticking = undefined;
    this.#renewer.tick();
    this.advance();
  }

  /** Reports after a short delay, so that handlers that end at about the same time share one report. */
  #gather(): void {
    if (this.#noneRunning()) this.advance();
    else this.#gathering ??= setTimeout(() => this.advance(), GATHER_MS);
  }

  #noneRunning(): boolean {
    for (const lease of this.#table.leases.values()) {
      if (!lease.result) return false;
    }
    return true;
  }

  async #drain(ownsProcess: boolean): Promise<void> {
    const table = this.#table;
    table.draining = true;
    await this.#until(() => table.leases.size === 0, this.#drainSeconds * 1000);

    for (const lease of table.leases.values()) table.stop(lease, "SHUTDOWN");
    await this.#until(() => this.#noneRunning(), STOPPING_MS);

    // If the server is waiting for a handler that is still running, a report would wrongly say that the
    // handler has stopped. Such a lease is left to expire instead.
    for (const lease of table.leases.values()) {
      if (lease.awaited) table.leases.delete(lease.token);
      else table.release(lease);
    }
    await this.#until(() => table.idle, LAST_REPORT_MS);

    if (table.leases.size > 0) {
      const text = `${table.leases.size} attempts were not reported. They run again when their leases expire.`;
      this.#send({ kind: "warning", text });
    }
    this.#send({ kind: "drained" });

    // The main thread terminates this thread when it gets "drained". If that has not happened in time, a
    // handler is blocking the main thread, and only SIGKILL can end the process.
    if (ownsProcess) setTimeout(() => process.kill(process.pid, "SIGKILL"), EXIT_MS);
  }

  async #until(condition: () => boolean, timeoutMs: number): Promise<void> {
    const deadline = performance.now() + timeoutMs;
    while (!condition() && performance.now() < deadline) {
      this.advance();
      await sleep(TICK_MS);
    }
  }
}
