import { type Client, type ClientDuplexStream, type StatusObject, status } from "@grpc/grpc-js";
import { ExchangeRequest, ExchangeResponse } from "../generated/perdure/v1/batch_service.js";
import { asBuffer, type Connection } from "./connection.js";
import { RpcError } from "./status.js";

interface OpenCall {
  resolve(response: Uint8Array): void;
  reject(error: RpcError): void;
  deadline: NodeJS.Timeout;
}

/** Carries unary calls over BatchService.Exchange, which costs both ends much less. */
export class Exchange {
  readonly #connection: Connection;
  #stream: ExchangeStream | undefined;

  constructor(connection: Connection) {
    this.#connection = connection;
  }

  /** Makes one call. It rejects with an RpcError. */
  call(method: string, request: Uint8Array, timeoutMs: number): Promise<Uint8Array> {
    if (!this.#stream?.usable) {
      this.#stream?.retire();
      this.#stream = new ExchangeStream(this.#connection);
    }
    return this.#stream.call(method, request, timeoutMs);
  }
}

class ExchangeStream {
  readonly #connection: Connection;
  readonly #channel: Client;
  readonly #stream: ClientDuplexStream<ExchangeRequest, ExchangeResponse>;
  readonly #open = new Map<number, OpenCall>();
  #lastId = 0;
  #retired = false;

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
      for (const { id, code, message, response } of answers) {
        if (code === status.OK) this.#take(id)?.resolve(response);
        else this.#fail(id, code, message);
      }
    });
    this.#stream.on("error", ({ code, details }: StatusObject) => this.#break(code, details));
    this.#stream.on("end", () => this.#break(status.UNAVAILABLE, "The server ended the stream."));
  }

  get usable(): boolean {
    return !this.#retired && this.#channel === this.#connection.channel;
  }

  call(method: string, request: Uint8Array, timeoutMs: number): Promise<Uint8Array> {
    const id = ++this.#lastId;

    return new Promise((resolve, reject) => {
      const deadline = setTimeout(() => this.#expire(id), timeoutMs);
      this.#open.set(id, { resolve, reject, deadline });
      this.#stream.write({ calls: [{ id, method, request }], cancelled: [] });
    });
  }

  /** Closes the stream once its open calls are answered, since an answer may hold tasks. */
  retire(): void {
    this.#retired = true;
    if (this.#open.size === 0) this.#stream.cancel();
  }

  #take(id: number): OpenCall | undefined {
    const call = this.#open.get(id);
    this.#open.delete(id);
    clearTimeout(call?.deadline);
    if (this.#retired && this.#open.size === 0) this.#stream.cancel();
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

  #break(code: status, details: string): void {
    this.#retired = true;
    for (const id of [...this.#open.keys()]) this.#fail(id, code, details);
  }
}
