// The handler `client` of docs/reference/conformance.md, through which the suite drives this library's client.
import {
  type Blob,
  Client,
  Conflict,
  Failure,
  handler,
  InvalidRequest,
  ResultTimeout,
  type Run,
  RunFailed,
} from "perdure";
import { z } from "zod";
import { hashOf } from "./blobs.js";

const debounce = z
  .object({
    quiet: z.number(),
    longest: z.number().optional(),
    count: z.int().optional(),
    keep: z.enum(["last", "all"]).optional(),
  })
  .transform(({ quiet, longest, ...rest }) => ({ quietSeconds: quiet, longestSeconds: longest, ...rest }));

const Order = z.object({
  do: z.string(),
  name: z.string().default(""),
  key: z.string().optional(),
  run_id: z.string().default(""),
  method: z.string().default(""),
  input: z.unknown().optional(),
  id: z.string().optional(),
  if_open: z.enum(["fail", "use", "queue", "replace"]).optional(),
  signal: z.object({ name: z.string(), payload: z.unknown().optional() }).optional(),
  debounce: debounce.optional(),
  prefix: z.string().optional(),
  path: z.string().default(""),
  after: z.int().optional(),
  delay: z.number().optional(),
  timeout: z.number().optional(),
});

async function carryOut(client: Client, order: z.infer<typeof Order>): Promise<unknown> {
  const { name, key, method, input, id, signal, debounce, timeout: timeoutSeconds } = order;
  const entity = client.entity(name, key ?? "");

  switch (order.do) {
    case "start":
      return describeRun(await client.start(name, input, { key, ifOpen: order.if_open, signal, debounce }));
    case "start_with_blob":
      return describeRun(await client.start(name, await client.blobs.upload(order.path)));
    case "read_blob":
      return hashOf(client.blobs.open(await client.run<Blob>(order.run_id).result()));
    case "current_run":
      return (await client.currentRun(name, key ?? ""))?.id;
    case "call":
      return client.run(order.run_id).call(name, input, { id, timeoutSeconds });
    case "call_entity":
      return entity.call(method, input, { id, timeoutSeconds });
    case "send_to_entity":
      return describeRun(await entity.send(method, input, { id, delaySeconds: order.delay }));
    case "entity_state":
      return entity.state();
    case "delete_entity":
      return entity.delete({ id });
    case "entity_keys": {
      const keys = [];
      for await (const each of client.entityKeys(name, { prefix: order.prefix })) keys.push(each);
      return keys;
    }
    case "read_stream": {
      const chunks = [];
      for await (const chunk of client
        .run(order.run_id)
        .stream(name, { after: order.after, timeoutSeconds })) {
        chunks.push({
          offset: chunk.offset,
          stage: chunk.stage,
          value: chunk.value,
          is_reset: chunk.isReset,
        });
      }
      return chunks;
    }
    default:
      throw new Error(`There is no order named '${order.do}'.`);
  }
}

function describeRun({ id, existed }: Run) {
  return { run_id: id, existed };
}

/** Converts an error that the suite expects to an output, and throws any other. */
function describeError(error: unknown) {
  if (error instanceof Failure) {
    return { error: "REFUSED", code: error.code, message: error.message, details: error.details ?? null };
  }
  if (error instanceof RunFailed) return { error: "RUN_FAILED", code: error.error.code };
  if (error instanceof ResultTimeout) return { error: "TIMEOUT" };
  if (error instanceof InvalidRequest) return { error: "INVALID_REQUEST" };
  if (error instanceof Conflict) return { error: "CONFLICT" };
  throw error;
}

export const useClient = handler({ name: "client", input: Order }, async (order) => {
  const client = new Client();
  try {
    return { value: (await carryOut(client, order)) ?? null };
  } catch (error) {
    return describeError(error);
  } finally {
    client.close();
  }
});
