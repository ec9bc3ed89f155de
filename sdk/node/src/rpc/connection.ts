import { Client, credentials, Metadata, status } from "@grpc/grpc-js";
import { type ConnectionSettings, isLoopback } from "../settings.js";
import { awaitSilentServer, silentServer } from "./overdue.js";
import { SCHEME } from "./resolver.js";
import { translate } from "./status.js";
import { VERSION_HEADERS } from "./version.js";

/** The (de)serializer of calls whose messages are already bytes. */
export const asIs = (bytes: Buffer): Buffer => bytes;

/** Views bytes as the Buffer that grpc-js wants, without a copy. */
export function asBuffer(bytes: Uint8Array): Buffer {
  return Buffer.from(bytes.buffer, bytes.byteOffset, bytes.byteLength);
}

/**
 * A channel to one of the servers, at first a random server. A channel that fails is replaced by a new
 * channel to the next address. The caller's pauses between retries therefore set the pace of reconnection,
 * and gRPC's slow backoff never applies.
 */
export class Connection {
  readonly #settings: ConnectionSettings;
  #channel: Client | undefined;
  #nextIndex: number;

  constructor(settings: ConnectionSettings) {
    this.#settings = settings;
    this.#nextIndex = Math.floor(Math.random() * settings.addresses.length);
  }

  get channel(): Client {
    this.#channel ??= this.#open();
    return this.#channel;
  }

  metadata(): Metadata {
    const metadata = new Metadata();
    for (const [name, value] of Object.entries(VERSION_HEADERS)) metadata.set(name, value);
    if (this.#settings.apiKey) metadata.set("authorization", `Bearer ${this.#settings.apiKey}`);
    return metadata;
  }

  /** Fails over if the status says that the server is unreachable. The old channel's open calls continue. */
  noteFailure(channel: Client, code: status): void {
    const outOfReach = code === status.UNAVAILABLE || code === status.DEADLINE_EXCEEDED;
    if (outOfReach && channel === this.#channel) this.close();
  }

  /**
   * Makes one unary call. It rejects with an RpcError, whose status is CANCELLED if the signal aborts. After
   * `overdueMs`, the call is abandoned if its server seems frozen.
   */
  unary(
    path: string,
    request: Uint8Array,
    timeoutMs: number,
    signal?: AbortSignal,
    overdueMs?: number,
  ): Promise<Buffer> {
    const channel = this.channel;

    return new Promise((resolve, reject) => {
      let isOpen = true;
      const cancel = () => call.cancel();
      const abandonIfSilent = async () => {
        if (
          !(await awaitSilentServer(
            () => this.channel,
            () => isOpen,
          ))
        )
          return;
        reject(silentServer());
        cancel();
      };
      const overdue = overdueMs === undefined ? undefined : setTimeout(abandonIfSilent, overdueMs);

      const call = channel.makeUnaryRequest(
        path,
        asBuffer,
        asIs,
        request,
        this.metadata(),
        { deadline: Date.now() + timeoutMs },
        (error, response) => {
          isOpen = false;
          clearTimeout(overdue);
          signal?.removeEventListener("abort", cancel);
          if (!error) return resolve(response ?? Buffer.alloc(0));

          const failure = translate(error, "unary");
          this.noteFailure(channel, failure.code);
          reject(failure);
        },
      );
      signal?.addEventListener("abort", cancel);
    });
  }

  close(): void {
    this.#channel?.close();
    this.#channel = undefined;
  }

  #open(): Client {
    const { addresses, tls, authorityPem } = this.#settings;
    const address = addresses[this.#nextIndex++ % addresses.length] as string;
    const security = tls
      ? credentials.createSsl(authorityPem === undefined ? null : Buffer.from(authorityPem))
      : credentials.createInsecure();

    return new Client(`${SCHEME}:${address}`, security, {
      "grpc.enable_http_proxy": isLoopback(address) ? 0 : 1,
      // With gRPC's shared pool of connections, a new channel would inherit the old channel's backoff.
      "grpc.use_local_subchannel_pool": 1,
      "grpc.service_config_disable_resolution": 1,
      "grpc.keepalive_time_ms": 10_000,
      "grpc.keepalive_timeout_ms": 10_000,
      "grpc.enable_retries": 0,
      "grpc.enable_channelz": 0,
      "grpc.max_receive_message_length": 8 * 1024 * 1024,
    });
  }
}
