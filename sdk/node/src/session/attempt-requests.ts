import { setTimeout as sleep } from "node:timers/promises";
import { status } from "@grpc/grpc-js";
import type { SignUrlRequest } from "../generated/perdure/v1/web_service.js";
import { AppendStagesRequest, Failure, Notes } from "../generated/perdure/v1/worker_service.js";
import { InternalErrorCounter, RpcError, retryDelayMs } from "../rpc/status.js";
import type { Lease, Spawn } from "./lease.js";
import type { LeaseTable } from "./lease-table.js";
import type { FromSession } from "./messages.js";
import { MAX_RESULT_BYTES, tooLarge } from "./reporting.js";
import type { WorkerService } from "./service.js";

/**
 * Makes the calls that a running handler waits for: spawning stages, reading pages of outputs and signing
 * addresses. Each call is retried until it is answered or the attempt is stopped.
 */
export class AttemptRequests {
  readonly #table: LeaseTable;
  readonly #service: WorkerService;
  readonly #send: (message: FromSession) => void;

  constructor(table: LeaseTable, service: WorkerService, send: (message: FromSession) => void) {
    this.#table = table;
    this.#service = service;
    this.#send = send;
  }

  readPage(lease: Lease, id: number, pageToken: string): Promise<void> {
    return this.#callWithRetries(lease, async () => {
      const page = await this.#service.readTask(lease.token, pageToken);
      this.#send({ kind: "answer", token: lease.token, id, answer: page });
    });
  }

  /** Signs an address. A refusal says nothing about the attempt, so it goes to the handler as an error. */
  signUrl(lease: Lease, id: number, request: SignUrlRequest): Promise<void> {
    const { token } = lease;
    return this.#callWithRetries(lease, async () => {
      try {
        this.#send({ kind: "answer", token, id, answer: await this.#service.signUrl(request) });
      } catch (error) {
        if (!(error instanceof RpcError) || error.transient) throw error;
        this.#send({ kind: "refusal", token, id, code: error.code, details: error.details });
      }
    });
  }

  /** Sends an attempt's spawns one at a time, since a later spawn may depend on an earlier spawn's stages. */
  async spawn(lease: Lease, spawn: Spawn): Promise<void> {
    if (lease.spawns.push(spawn) > 1) return;

    for (let next = lease.spawns[0]; next && lease.active; next = lease.spawns[0]) {
      await this.#callWithRetries(lease, () => this.#append(lease, next));
    }
  }

  async #append(lease: Lease, { id, stages }: Spawn): Promise<void> {
    // Send only the secrets with the spawn. Progress goes with the heartbeats that renew the lease, which are
    // sent one at a time, so that older progress never overwrites newer.
    const notes = Notes.create({ secretsJson: lease.notes.secrets });
    const request = { leaseToken: lease.token, stages, notes };
    const bytes = AppendStagesRequest.encode(request).finish().length;
    if (bytes > MAX_RESULT_BYTES) return this.#refuse(lease, tooLarge("The spawn", bytes));

    await this.#service.appendStages(request);
    lease.spawns.shift();
    lease.notes.work.noteStoredSpawn();
    this.#send({ kind: "answer", token: lease.token, id });
  }

  async #callWithRetries(lease: Lease, call: () => Promise<void>): Promise<void> {
    const internalErrors = new InternalErrorCounter();

    for (let failures = 0; lease.active; failures++) {
      try {
        return await call();
      } catch (error) {
        if (!(error instanceof RpcError) || error.code === status.INVALID_ARGUMENT) {
          const message = error instanceof RpcError ? error.details : String(error);
          return this.#refuse(lease, Failure.create({ code: "VALIDATION_ERROR", message }));
        }
        if (error.code === status.DATA_LOSS) {
          return this.#refuse(lease, Failure.create({ code: "HANDLER_FAILED", message: error.details }));
        }
        if (lease.active && internalErrors.isExhaustedBy(error)) return this.#table.giveUp(lease);

        // FAILED_PRECONDITION means that the server has ended the attempt. Only a heartbeat's answer gives
        // the reason, so make a heartbeat due now; its answer stops the handler.
        if (error.code === status.FAILED_PRECONDITION) lease.renewAt = 0;
        else this.#service.warnOfFailure(error);
        await sleep(retryDelayMs(failures));
      }
    }
  }

  #refuse(lease: Lease, failure: Failure): void {
    if (lease.active) lease.refusal = failure;
    this.#table.stop(lease, "REFUSED");
  }
}
