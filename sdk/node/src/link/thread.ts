// The entry point of the session's thread.
import { parentPort, workerData } from "node:worker_threads";
import { Link } from "./link.js";

const link = new Link(workerData, (message) => parentPort?.postMessage(message));
parentPort?.on("message", (message) => link.receive(message));
link.advance();
