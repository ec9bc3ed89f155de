import { PerdureError, ResultTimeout, RunCancelled, RunFailed } from "../errors.js";
import { RunStatus } from "../generated/perdure/v1/run.js";
import { GetResultRequest, GetResultResponse } from "../generated/perdure/v1/run_service.js";
import { decodeOptional } from "../json.js";
import type { Service } from "./service.js";
import { recordedError } from "./views.js";
import type { Wait } from "./wait.js";

const GET_RESULT = ["RunService/GetResult", GetResultRequest, GetResultResponse] as const;

/** Waits for a run's result. `first` is the answer to a long poll that has already been made, if any. */
export async function awaitResult(
  service: Service,
  runId: string,
  wait: Wait,
  first?: GetResultResponse,
): Promise<unknown> {
  const poll = () => {
    const { waitSeconds, options } = wait.poll();
    return service.call(GET_RESULT, { runId, waitSeconds }, options);
  };

  for (let answer = first ?? (await poll()); ; answer = await poll()) {
    const { status, outputJson, failedStage, error } = answer;

    if (status === RunStatus.COMPLETED) return decodeOptional(outputJson) ?? null;
    if (status === RunStatus.FAILED) throw new RunFailed(runId, failedStage, recordedError(error));
    if (status === RunStatus.CANCELLED) throw new RunCancelled(runId);
    if (!(status in RunStatus)) {
      throw new PerdureError(
        `Run ${runId} has the status ${status}, which this library does not know. Upgrade the library.`,
      );
    }
    if (wait.isOver) throw new ResultTimeout(`Run ${runId} had not ended after ${wait.timeoutSeconds} s.`);
  }
}
