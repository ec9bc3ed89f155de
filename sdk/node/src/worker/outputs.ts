import type { StageOutput } from "../generated/perdure/v1/worker_service.js";
import { decodeOptional } from "../json.js";
import type { Outputs } from "./context.js";

/** One page of outputs, and the token of the next page. */
export interface Page {
  outputs: StageOutput[];
  nextPageToken: string;
}

/** A task's outputs. Only the first page and the page that is being read are kept in memory. */
export class PagedOutputs implements Outputs {
  readonly #first: Page;
  readonly #read: (pageToken: string) => Promise<Page>;

  constructor(first: Page, read: (pageToken: string) => Promise<Page>) {
    this.#first = first;
    this.#read = read;
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<[string, unknown]> {
    for (let page: Page | undefined = this.#first; page; page = await this.#after(page)) {
      for (const { stage, outputJson } of page.outputs) yield [stage, decodeOptional(outputJson) ?? null];
    }
  }

  async get(stage: string): Promise<unknown> {
    for (let page: Page | undefined = this.#first; page; page = await this.#after(page)) {
      const found = page.outputs.find((output) => output.stage === stage);
      if (found) return decodeOptional(found.outputJson) ?? null;
    }
    return undefined;
  }

  #after(page: Page): Promise<Page> | undefined {
    return page.nextPageToken ? this.#read(page.nextPageToken) : undefined;
  }
}
