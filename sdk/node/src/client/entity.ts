import { randomUUID } from "node:crypto";
import { InvalidRequest } from "../errors.js";
import * as wire from "../generated/perdure/v1/entity_service.js";
import type { EntityCall } from "../generated/perdure/v1/run_request.js";
import { decodeOptional, encode } from "../json.js";
import { awaitResult } from "./result.js";
import { checked, Run } from "./run.js";
import type { Service } from "./service.js";
import { type ResultOptions, Wait } from "./wait.js";

const CALL_ENTITY = ["EntityService/CallEntity", wire.CallEntityRequest, wire.CallEntityResponse] as const;
const GET_ENTITY = ["EntityService/GetEntity", wire.GetEntityRequest, wire.GetEntityResponse] as const;
const LIST_ENTITIES = [
  "EntityService/ListEntities",
  wire.ListEntitiesRequest,
  wire.ListEntitiesResponse,
] as const;

/** What every call of an entity may have. */
export interface EntityCallOptions {
  /** A later call of this entity with the same id gives the same run, so it takes effect once. */
  id?: string | undefined;
  /** The call joins the entity's queue only after this long. */
  delaySeconds?: number | undefined;
  /** A W3C trace context, which every attempt gets. */
  traceparent?: string | undefined;
  /** The W3C tracestate that goes with `traceparent`. */
  tracestate?: string | undefined;
}

/**
 * A handle on state that lives by a key, and whose methods a Python worker serves. Get one from a Client. Each
 * call is a run of its own. The calls of one key run one at a time, in order of arrival.
 */
export class Entity<State = unknown> {
  readonly #service: Service;

  constructor(
    service: Service,
    readonly name: string,
    readonly key: string,
  ) {
    this.#service = service;
  }

  /**
   * Stores a call, and then waits for its result as `run.result` does. After a timeout or an abort, a call
   * that was stored goes on. The result is not checked against `Output`.
   */
  async call<Output = unknown>(
    method: string,
    input?: unknown,
    options: EntityCallOptions & ResultOptions = {},
  ): Promise<Output> {
    return (await this.#await(this.#request({ method }, input, options), options)) as Output;
  }

  /** Stores a call and returns its run, without waiting. */
  async send<Output = unknown>(
    method: string,
    input?: unknown,
    options: EntityCallOptions = {},
  ): Promise<Run<Output>> {
    const request = this.#request({ method }, input, options);
    const { runId, existed } = await this.#service.call(CALL_ENTITY, request);
    return new Run(this.#service, runId, existed);
  }

  /**
   * Reads the state as last committed, or undefined if the key has none. It needs no worker. The state is not
   * checked against `State`.
   */
  async state(): Promise<State | undefined> {
    const entity = { name: this.name, key: this.key };
    const { stateJson } = await this.#service.call(GET_ENTITY, { entity, unmasked: true });
    return decodeOptional(stateJson) as State | undefined;
  }

  /** Waits for the earlier calls to end, and deletes the state. The deletion needs no worker. */
  async delete(options: EntityCallOptions & ResultOptions = {}): Promise<void> {
    await this.#await(this.#request({ delete: true }, undefined, options), options);
  }

  #request(
    action: Pick<EntityCall, "method" | "delete">,
    input: unknown,
    { id = "", delaySeconds = 0, traceparent, tracestate }: EntityCallOptions,
  ): wire.CallEntityRequest {
    return wire.CallEntityRequest.create({
      call: { entity: { name: this.name, key: this.key }, ...action, id, delaySeconds },
      inputJson: input === undefined ? "" : checked(() => encode(input, "input")),
      traceparent,
      tracestate,
      requestId: randomUUID(),
    });
  }

  /** Stores a call and waits for its result. A quick call takes only one request. */
  async #await(request: wire.CallEntityRequest, limits: ResultOptions): Promise<unknown> {
    const wait = new Wait(limits);
    const { waitSeconds, options } = wait.firstPoll(this.#service.timeoutMs);
    const { runId, result } = await this.#service.call(CALL_ENTITY, { ...request, waitSeconds }, options);
    return awaitResult(this.#service, runId, wait, result);
  }
}

/** Yields the keys that have state under a name, a page at a time. */
export async function* entityKeys(service: Service, name: string, keyPrefix: string): AsyncGenerator<string> {
  // Without a name, the server would list the keys of all entities together.
  if (!name) throw new InvalidRequest("The entity's name must not be empty.");

  let pageToken = "";
  do {
    const page = await service.call(LIST_ENTITIES, { name, keyPrefix, pageSize: 0, pageToken });
    for (const entity of page.entities) yield entity.key;
    pageToken = page.nextPageToken;
  } while (pageToken);
}
