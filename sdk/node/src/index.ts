export { Blob } from "./blobs/blob.js";
export type { BlobContent, BlobOptions, Blobs } from "./blobs/blobs.js";
export { Client, type ClientOptions, type Received, type StartOptions } from "./client/client.js";
export type { Entity, EntityCallOptions } from "./client/entity.js";
export type { Debounce, KeyOptions } from "./client/keys.js";
export type { Run, RunCallOptions, SignalResult } from "./client/run.js";
export type { Chunk, StreamOptions } from "./client/stream.js";
export type {
  AttemptOutcome,
  AttemptView,
  RunStatus,
  RunView,
  StageStatus,
  StageView,
} from "./client/views.js";
export type { ResultOptions } from "./client/wait.js";
export * from "./errors.js";
export type { AttemptOptions, Pipeline, Poll, Retry, Stage } from "./pipeline.js";
export type { Schema } from "./schema.js";
export type { ConnectionOptions } from "./settings.js";
export type { Grant } from "./signed-url.js";
export type { Context, Log, Outputs, Values } from "./worker/context.js";
export { AwaitApproval, type Handler, type HandlerOptions, handler } from "./worker/handler.js";
export type { WorkerOptions } from "./worker/options.js";
export { Worker } from "./worker/worker.js";
