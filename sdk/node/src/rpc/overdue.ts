/**
 * A proxy such as nginx chooses a server for each stream and each unary call, and answers keepalive pings
 * itself. So the connection looks healthy while the calls at a frozen server get no answer. A late answer
 * alone proves nothing, since the server or the network may just be slow. An overdue call is therefore
 * abandoned only if the address answers some health checks and leaves others unanswered, which shows that one
 * server behind it is frozen and another works.
 */

import { setTimeout as sleep } from "node:timers/promises";
import { type Client, status } from "@grpc/grpc-js";
import { RpcError } from "./status.js";

/** How long a stream may be silent before it is probed. */
export const OVERDUE_MS = 5000;
/**
 * How long an answer may take before it is overdue, for a probe, a heartbeat, a report, and a stream that has
 * never answered.
 */
export const SHORT_OVERDUE_MS = 500;

/**
 * How many health checks to send at once. A round-robin proxy with at most this many servers sends one to
 * each.
 */
const CHECKS_AT_ONCE = 8;
const CHECK_MS = 2000;

export function silentServer(): RpcError {
  return new RpcError(status.DEADLINE_EXCEEDED, "A server behind the address has stopped answering.");
}

/**
 * Repeats the health checks. Resolves to true once they show a frozen server beside a working one, or to
 * false once the call is no longer overdue.
 */
export async function awaitSilentServer(channel: () => Client, isOverdue: () => boolean): Promise<boolean> {
  while (isOverdue()) {
    const codes = await Promise.all(Array.from({ length: CHECKS_AT_ONCE }, () => checkHealth(channel())));
    if (codes.includes(status.OK) && codes.includes(status.DEADLINE_EXCEEDED)) return isOverdue();
    await sleep(CHECK_MS, undefined, { ref: false });
  }
  return false;
}

/** Sends one health check, which a working server answers even when it is overloaded. */
function checkHealth(channel: Client): Promise<status> {
  const asIs = (bytes: Buffer) => bytes;
  const options = { deadline: Date.now() + CHECK_MS };

  return new Promise((resolve) => {
    channel.makeUnaryRequest("/grpc.health.v1.Health/Check", asIs, asIs, Buffer.alloc(0), options, (error) =>
      resolve(error?.code ?? status.OK),
    );
  });
}
