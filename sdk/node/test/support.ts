import assert from "node:assert/strict";
import { type ChildProcess, execFileSync, type SpawnOptions, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { type AddressInfo, createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, before, type TestContext } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { Client, type Handler, type Run, RunFailed, Worker, type WorkerOptions } from "perdure";

const PATIENCE_MS = 45_000;

/** Options for `result`, so that a test fails rather than hangs. */
export const soon = { timeoutSeconds: PATIENCE_MS / 1000 };

for (const name of Object.keys(process.env)) {
  if (name.startsWith("PERDURE_")) delete process.env[name];
}

/** Waits until `probe` gives something truthy. */
export async function until<Value>(probe: () => Value | Promise<Value>): Promise<NonNullable<Value>> {
  const deadline = performance.now() + PATIENCE_MS;
  for (;;) {
    const value = await probe();
    if (value) return value;
    assert.ok(performance.now() < deadline, `Never true: ${probe}`);
    await sleep(20);
  }
}

/** A child process, and all that it has printed. */
export class Program {
  readonly process: ChildProcess;
  readonly exited: Promise<unknown[]>;
  output = "";

  constructor(command: string, args: string[], options: SpawnOptions = {}) {
    this.process = spawn(command, args, { ...options, stdio: ["ignore", "pipe", "pipe"] });
    this.exited = once(this.process, "close");
    for (const stream of [this.process.stdout, this.process.stderr]) {
      stream?.on("data", (chunk) => {
        this.output += chunk;
      });
    }
  }

  printed(pattern: RegExp): Promise<RegExpExecArray> {
    return until(() => {
      const match = pattern.exec(this.output);
      assert.ok(match || this.process.exitCode === null, `It exited early:\n${this.output}`);
      return match;
    });
  }

  async kill(): Promise<void> {
    this.process.kill("SIGKILL");
    await this.exited;
  }
}

/** A real server for the tests of one file. It keeps its port and its database across restarts. */
export class Server {
  address = "127.0.0.1:0";
  client!: Client;
  readonly #folder = mkdtempSync(join(tmpdir(), "perdure-node-"));
  readonly #flags: string[];
  #program: Program | undefined;

  constructor(...flags: string[]) {
    this.#flags = flags;
    before(async () => {
      await this.start();
      this.client = new Client({ address: this.address });
    });
    after(async () => {
      this.client?.close();
      await this.kill();
      rmSync(this.#folder, { recursive: true });
    });
  }

  async start(): Promise<void> {
    const flags = ["--listen", this.address, "--http", "off", ...this.#flags];
    this.#program = new Program("perdure", ["server", ...flags], { cwd: this.#folder });
    this.address = (await this.#program.printed(/listening on ([^,]+),/))[1] as string;
  }

  async kill(): Promise<void> {
    await this.#program?.kill();
  }

  /** Has the database refuse such rows until the test ends, so that the server answers INTERNAL. */
  failAt(t: TestContext, table: string, condition: string): void {
    this.#execute(`CREATE TRIGGER fault BEFORE INSERT ON ${table} WHEN ${condition}
      BEGIN SELECT RAISE(ABORT, 'a planted fault'); END`);
    t.after(() => this.#execute("DROP TRIGGER fault"));
  }

  #execute(sql: string): void {
    const script = "import sqlite3, sys; sqlite3.connect('perdure.db', timeout=45).execute(sys.argv[1])";
    execFileSync("python3", ["-c", script, sql], { cwd: this.#folder });
  }

  /** Serves handlers until the test ends. */
  serve(t: TestContext, handlers: Handler[], options: Partial<WorkerOptions> = {}): Worker {
    const worker = new Worker({
      address: this.address,
      handlers,
      drainSeconds: 0,
      onWarning() {},
      ...options,
    });
    worker.start();
    t.after(() => worker.stop());
    return worker;
  }
}

/** The address of a listener that hangs up on every caller, until the test ends. */
export async function brokenAddress(t: TestContext): Promise<string> {
  const listener = createServer((socket) => socket.resetAndDestroy()).listen(0, "127.0.0.1");
  await once(listener, "listening");
  t.after(() => listener.close());
  return `127.0.0.1:${(listener.address() as AddressInfo).port}`;
}

/** The error of a run that must fail. */
export async function errorOf(starting: Promise<Run>) {
  const outcome = await (await starting).result(soon).catch((error: unknown) => error);
  assert.ok(outcome instanceof RunFailed, `The run gave ${String(outcome)}`);
  return outcome.error;
}

/** The outcomes of a stage's attempts. */
export async function outcomesOf(run: Run, stage: string) {
  return (await run.view()).stages.get(stage)?.attempts.map((attempt) => attempt.outcome);
}
