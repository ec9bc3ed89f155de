import { setTimeout as sleep } from "node:timers/promises";
import { type Client, type ClientDuplexStream, type StatusObject, status } from "@grpc/grpc-js";
import { ExchangeRequest, ExchangeResponse } from "../generated/perdure/v1/batch_service.js";
import { asBuffer, type Connection } from "./connection.js";
import { awaitSilentServer, OVERDUE_MS, SHORT_OVERDUE_MS, silentServer } from "./overdue.js";
import { RpcError, translate } from "./status.js";

/**
 * The largest request that goes on a batch stream. A larger one is sent as a unary call: a stream would save
 * it little, and if a proxy refuses it as too large, no other call fails with it.
 */
const MAX_STREAMED_BYTES = 128 * 1024;
/**
 * The most that one stream carries before it is replaced. A proxy treats a stream as one request, and nginx
 * by default resets a request once it has carried 1 MiB.
 */
const STREAM_BYTES = 1000 * 1024;
const CALL_OVERHEAD_BYTES = 64;
/**
 * Streams are replaced after this long, because a proxy times out an idle stream, and a reloaded proxy keeps
 * its old process alive while any stream lasts.
 */
const STREAM_MS = 20_000;
/**
 * A call of a method that does not exist, which a working server refuses at once, even when it is overloaded.
 */
const PROBE = { id: -1, method: "Probe", request: new Uint8Array() };

interface OpenCall {
  resolve(response: Uint8Array): void;
  reject(error: RpcError): void;
  deadline: NodeJS.Timeout;
}

/** Carries unary calls over BatchService.Exchange, which costs both ends much less than separate calls. */
export class BatchChannel {
  readonly #connection: Connection;
  #stream: BatchStream | undefined;

  constructor(connection: Connection) {
    this.#connection = connection;
  }

  /** Makes one call. It rejects with an RpcError. */
  call(path: string, request: Uint8Array, timeoutMs: number): Promise<Uint8Array> {
    if (request.length > MAX_STREAMED_BYTES) {
      // The call is allowed a second more for each MiB before it is overdue.
      const overdueMs = SHORT_OVERDUE_MS + request.length / 1024;
      return this.#connection.unary(path, request, timeoutMs, undefined, overdueMs);
    }

    if (!this.#stream?.canTake(request)) {
      this.#stream?.retire();
      this.#stream = new BatchStream(this.#connection);
    }
    return this.#stream.call(path.slice(path.lastIndexOf("/") + 1), request, timeoutMs);
  }
}

class BatchStream {
  readonly #connection: Connection;
  readonly #channel: Client;
  readonly #stream: ClientDuplexStream<ExchangeRequest, ExchangeResponse>;
  readonly #open = new Map<number, OpenCall>();
  #lastId = 0;
  #sentBytes = 0;
  #messagesReceived = 0;
  #retired = false;
  #ended = false;
  readonly #aging = setTimeout(() => this.retire(), STREAM_MS).unref();

  constructor(connection: Connection) {
    this.#connection = connection;
    this.#channel = connection.channel;
    this.#stream = this.#channel.makeBidiStreamRequest(
      "/perdure.v1.BatchService/Exchange",
      (request: ExchangeRequest) => asBuffer(ExchangeRequest.encode(request).finish()),
      (bytes) => ExchangeResponse.decode(bytes),
      connection.metadata(),
    );

    this.#stream.on("data", ({ answers }: ExchangeResponse) => {
      this.#messagesReceived++;
      for (const { id, code, message, response } of answers) {
        if (code === status.OK) this.#take(id)?.resolve(response);
        else this.#fail(id, code, message);
      }
    });
    this.#stream.on("error", (error: StatusObject) => this.#break(translate(error, "stream")));
    this.#stream.on("end", () => this.#break(new RpcError(status.UNAVAILABLE, "The stream has ended.")));
    void this.#watch();
  }

  canTake(request: Uint8Array): boolean {
    const hasRoom = this.#sentBytes + request.length + CALL_OVERHEAD_BYTES <= STREAM_BYTES;
    return hasRoom && !this.#ended && this.#channel === this.#connection.channel;
  }

  call(method: string, request: Uint8Array, timeoutMs: number): Promise<Uint8Array> {
    const id = ++this.#lastId;
    this.#sentBytes += request.length + CALL_OVERHEAD_BYTES;
    // Once the stream is half full, end it at the next moment when it has no unanswered call. If it were
    // replaced only when full, calls that overlap would often end up on two streams, which a proxy may send
    // to different servers.
    if (this.#sentBytes > STREAM_BYTES / 2) this.#retired = true;

    return new Promise((resolve, reject) => {
      const deadline = setTimeout(() => this.#expire(id), timeoutMs);
      this.#open.set(id, { resolve, reject, deadline });
      this.#stream.write({ calls: [{ id, method, request }], cancelled: [] });
    });
  }

  /**
   * Ends the stream as soon as it has no open call. It does not end sooner, since an answer may carry tasks.
   */
  retire(): void {
    this.#retired = true;
    this.#endIfFinished();
  }

  /**
   * Ends the stream if its server is frozen. Silence alone does not show that, since an ordinary call may
   * take long, so a silent stream is sent PROBE, which a working server answers at once.
   */
  async #watch(): Promise<void> {
    for (let quietMs = SHORT_OVERDUE_MS; !this.#ended; quietMs = OVERDUE_MS) {
      const received = this.#messagesReceived;
      const isSilent = () => !this.#ended && this.#messagesReceived === received;

      await sleep(quietMs, undefined, { ref: false });
      if (!isSilent()) continue;

      this.#stream.write({ calls: [PROBE], cancelled: [] });
      await sleep(SHORT_OVERDUE_MS, undefined, { ref: false });
      if (await awaitSilentServer(() => this.#connection.channel, isSilent)) {
        this.retire();
        for (const id of [...this.#open.keys()]) this.#take(id)?.reject(silentServer());
      }
    }
  }

  #endIfFinished(): void {
    if (!this.#retired || this.#open.size > 0) return;

    this.#ended = true;
    clearTimeout(this.#aging);
    this.#stream.cancel();
  }

  #take(id: number): OpenCall | undefined {
    const call = this.#open.get(id);
    this.#open.delete(id);
    clearTimeout(call?.deadline);
    this.#endIfFinished();
    return call;
  }

  #fail(id: number, code: status, details: string): void {
    this.#connection.noteFailure(this.#channel, code);
    this.#take(id)?.reject(new RpcError(code, details));
  }

  #expire(id: number): void {
    this.#stream.write({ calls: [], cancelled: [id] });
    this.#fail(id, status.DEADLINE_EXCEEDED, "The server did not answer in time.");
  }

  #break({ code, details }: RpcError): void {
    this.retire();
    for (const id of [...this.#open.keys()]) this.#fail(id, code, details);
  }
}
