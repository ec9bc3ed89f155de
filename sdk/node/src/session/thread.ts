// The entry point of the session's thread.
import { parentPort, workerData } from "node:worker_threads";
import { Session } from "./session.js";

const session = new Session(workerData, (message) => parentPort?.postMessage(message));
parentPort?.on("message", (message) => session.receive(message));
session.advance();
