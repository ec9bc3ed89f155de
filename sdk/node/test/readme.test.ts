import assert from "node:assert/strict";
import { mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { Program, Server } from "./support.js";

const server = new Server();
const readme = readFileSync("README.md", "utf8");

function blocks(language: string): string[] {
  const fenced = new RegExp(`\`\`\`${language}\n(.*?)\`\`\``, "gs");
  return [...readme.matchAll(fenced)].map((match) => match[1] as string);
}

/** The README's lines install the newest versions. The test keeps to those in the lock file. */
function pinned(commands: string): string {
  const { devDependencies } = JSON.parse(readFileSync("package.json", "utf8"));
  return commands.replace(/ (zod|typescript)\b/g, (_, name) => ` ${name}@${devDependencies[name]}`);
}

test("the README's lines install the tarball elsewhere, compile its examples, and run a worker", async (t) => {
  const root = mkdtempSync(join(tmpdir(), "perdure-readme-"));
  t.after(() => rmSync(root, { recursive: true }));
  const [packed, project] = [join(root, "sdk/node"), join(root, "project")];
  for (const folder of [packed, project]) mkdirSync(folder, { recursive: true });

  // npm tells its scripts of this package's folder, which a user's shell knows nothing of.
  const inherited = Object.entries(process.env).filter(
    ([name]) => !/^npm_(config_local_|package_)/.test(name),
  );
  const env = {
    ...Object.fromEntries(inherited),
    PERDURE: root,
    PERDURE_ADDRESS: server.address,
    npm_config_prefer_offline: "true",
    npm_config_audit: "false",
  };
  const shell = async (commands: string, cwd = project) => {
    const program = new Program("bash", ["-ec", commands], { cwd, env, timeout: 120_000 });
    assert.deepEqual(await program.exited, [0, null], program.output);
    return program.output;
  };

  // It is installed and built already, and other tests are using that build.
  await shell(`npm pack --ignore-scripts --pack-destination "${packed}"`, process.cwd());

  const [, install = "", launch = ""] = blocks("sh");
  const [compile, serve] = launch.trim().split("\n");
  await shell(pinned(install));

  const files = blocks("ts").map((source) => {
    const name = /^\/\/ (\w+\.ts)\n/.exec(source)?.[1];
    assert.ok(name, `An example does not begin with its file's name:\n${source}`);
    writeFileSync(join(project, name), source);
    return name;
  });
  await shell(`${compile} ${files.join(" ")}`);

  const worker = new Program("bash", ["-c", `exec ${serve}`], { cwd: project, env });
  t.after(() => worker.kill());
  assert.equal(await shell("node start.js"), "Hello, Ada!\n");
  assert.equal(await shell("node words.js"), "one word after another\n");
  assert.equal(await shell("node shout.js"), "10000000 QUIET\n");

  writeFileSync(join(project, "carts.py"), blocks("python")[0] ?? "");
  const python = new Program("perdure", ["worker", "carts:app"], { cwd: project, env });
  t.after(() => python.kill());
  assert.equal(await shell("node visit.js"), "2 1 [ 'tea' ]\n", python.output);

  worker.process.kill("SIGTERM");
  assert.deepEqual(await worker.exited, [0, null], worker.output);
});
