// The callers, the origin and the dialogue with the test, shared by the Node.js applications.

import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

export const TTL = 2;
export const LONG_TTL = 1000;
export const url = `redis://127.0.0.1:${process.argv[2]}`;

let originCalls = 0;

export async function origin(ms = 100) {
  originCalls += 1;
  return sleep(ms, "row");
}

/**
 * @template T
 * @param {(caller: number) => Promise<T>} job
 */
export function together(job) {
  return Promise.all(Array.from({ length: 50 }, (_, caller) => job(caller)));
}

/**
 * @param {() => Promise<Record<string, unknown>>} state
 * @param {Record<string, (caller: number) => Promise<string>>} reads
 */
export async function serve(state, reads) {
  for await (const line of createInterface({ input: process.stdin })) {
    if (line === "state") {
      console.log(...Object.entries(await state()).map(([name, value]) => `${name}=${value}`));
    } else {
      originCalls = 0;
      const rows = (await together(reads[line])).filter((row) => row === "row");
      console.log(`${rows.length} ${originCalls}`);
    }
  }
  process.exit();
}
