import { SignUrlRequest, SignUrlResponse } from "../generated/perdure/v1/web_service.js";
import * as wire from "../generated/perdure/v1/worker_service.js";
import { BatchChannel } from "../rpc/batch-stream.js";
import { Connection } from "../rpc/connection.js";
import { SHORT_OVERDUE_MS } from "../rpc/overdue.js";
import { RpcError } from "../rpc/status.js";
import type { ConnectionSettings } from "../settings.js";

const CALL_TIMEOUT_MS = 15_000;
const WARNING_INTERVAL_MS = 30_000;

const pathOf = (method: string) => `/perdure.v1.WorkerService/${method}`;

/** Makes a worker's calls. Each call is tried once, and rejects with an RpcError. */
export class WorkerService {
  readonly #connection: Connection;
  /**
   * Lease calls have a stream to themselves, because the worker ends its waiting Lease call by sending
   * another, and both must reach the same server, even through a proxy.
   */
  readonly #leases: BatchChannel;
  readonly #reports: BatchChannel;
  readonly #warn: (text: string) => void;
  readonly #warnedAt = new Map<number | undefined, number>();

  constructor(settings: ConnectionSettings, warn: (text: string) => void) {
    this.#connection = new Connection(settings);
    this.#leases = new BatchChannel(this.#connection);
    this.#reports = new BatchChannel(this.#connection);
    this.#warn = warn;
  }

  async lease(request: wire.LeaseRequest): Promise<wire.Task[]> {
    const bytes = wire.LeaseRequest.encode(request).finish();
    const timeoutMs = (request.waitSeconds ?? 0) * 1000 + CALL_TIMEOUT_MS;
    return wire.LeaseResponse.decode(await this.#leases.call(pathOf("Lease"), bytes, timeoutMs)).tasks;
  }

  async report(request: wire.ReportResultsRequest): Promise<wire.ReportResultsResponse> {
    const bytes = wire.ReportResultsRequest.encode(request).finish();
    const response = await this.#reports.call(pathOf("ReportResults"), bytes, 2 * CALL_TIMEOUT_MS);
    return wire.ReportResultsResponse.decode(response);
  }

  async heartbeat(
    request: wire.HeartbeatRequest,
    timeoutMs: number,
    signal?: AbortSignal,
  ): Promise<wire.LeaseState[]> {
    const bytes = wire.HeartbeatRequest.encode(request).finish();
    const overdueMs = (request.waitSeconds ?? 0) * 1000 + SHORT_OVERDUE_MS + bytes.length / 1024;
    const response = await this.#connection.unary(pathOf("Heartbeat"), bytes, timeoutMs, signal, overdueMs);
    return wire.HeartbeatResponse.decode(response).leases;
  }

  async appendStages(request: wire.AppendStagesRequest): Promise<void> {
    await this.#unary("AppendStages", wire.AppendStagesRequest.encode(request).finish(), 4 * CALL_TIMEOUT_MS);
  }

  async readTask(leaseToken: string, pageToken: string): Promise<wire.ReadTaskResponse> {
    const bytes = wire.ReadTaskRequest.encode({ leaseToken, pageToken, history: undefined }).finish();
    return wire.ReadTaskResponse.decode(await this.#unary("ReadTask", bytes, CALL_TIMEOUT_MS));
  }

  async signUrl(request: SignUrlRequest): Promise<string> {
    const bytes = SignUrlRequest.encode(request).finish();
    const response = await this.#connection.unary("/perdure.v1.WebService/SignUrl", bytes, CALL_TIMEOUT_MS);
    return SignUrlResponse.decode(response).url;
  }

  /** Warns of a failed call, at most once in WARNING_INTERVAL_MS for each status. */
  warnOfFailure(error: unknown): void {
    const code = error instanceof RpcError ? error.code : undefined;
    const now = performance.now();
    if (now - (this.#warnedAt.get(code) ?? -Infinity) < WARNING_INTERVAL_MS) return;

    this.#warnedAt.set(code, now);
    const cause = error instanceof Error ? error.message : String(error);
    this.#warn(`A call to the server failed, and will be repeated. ${cause}`);
  }

  #unary(method: string, request: Uint8Array, timeoutMs: number): Promise<Buffer> {
    return this.#connection.unary(pathOf(method), request, timeoutMs);
  }
}
