// A Redis, a sidecar and a browser of one test's own, all on loopback.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtemp, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { Redis } from "ioredis";
import { chromium } from "playwright-core";

/** @import {Browser, BrowserContextOptions} from "playwright-core" */

const TIMEOUT_MS = 30_000;
const QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking";

export const launchBrowser = () =>
  chromium.launch({
    executablePath: process.env.CHROMIUM,
    // Chromium's sandbox does not start as root.
    chromiumSandbox: process.getuid?.() !== 0,
    args: [...QUIET.split(" "), "--disable-component-update", "--disable-sync"],
  });

/**
 * @template T
 * @param {string} what
 * @param {() => T | Promise<T>} attempt
 * @returns {Promise<NonNullable<T>>}
 */
export async function until(what, attempt) {
  for (const deadline = Date.now() + TIMEOUT_MS; Date.now() < deadline; await sleep(20)) {
    const outcome = await attempt();
    if (outcome) return outcome;
  }
  throw new Error(`gave up waiting for ${what}`);
}

export class Stage {
  /** @type {(() => unknown)[]} */
  #cleanUps = [];
  folder = "";
  link = "";
  /**
   * Script errors, refusals by the page's own policy, and requests to anywhere else.
   * @type {string[]}
   */
  faults = [];
  stopRedis = async () => {};
  stopSidecar = async () => {};

  /**
   * @param {string} settings
   * @param {Record<string, string>} files
   */
  async start(settings, files = {}) {
    this.folder = await mkdtemp(join(tmpdir(), "snowshed-"));
    this.#cleanUps.push(() => rm(this.folder, { recursive: true }));
    for (const [name, text] of Object.entries({ ...files, "snowshed.toml": settings })) {
      await writeFile(join(this.folder, name), text);
    }
    const socket = ["--port", "0", "--unixsocket", "redis.sock", "--save", ""];
    const memory = ["--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru"];
    [, this.stopRedis] = await this.#run("REDIS_SERVER", [...socket, ...memory], /ready to accept/i);
    const addresses = ["--listen", `unix://${this.folder}/snowshed.sock`, "--admin", "127.0.0.1:0"];
    const flags = [...addresses, "--upstream", `unix://${this.folder}/redis.sock`, "--config", "snowshed.toml"];
    [this.link, this.stopSidecar] = await this.#run("SNOWSHED", flags, /http:\S+(?=\n)/);
    return this;
  }

  /**
   * Runs the program that a variable names, until its output has what is awaited.
   * @param {string} variable
   * @param {string[]} flags
   * @param {RegExp} awaited
   * @returns {Promise<[found: string, stop: () => Promise<void>]>}
   */
  async #run(variable, flags, awaited) {
    const child = spawn(process.env[variable] ?? variable, flags, { cwd: this.folder, env: {} });
    const exit = once(child, "exit");
    const stop = async () => {
      child.kill("SIGKILL");
      await exit;
    };
    this.#cleanUps.push(stop);
    let log = "";
    for (const stream of [child.stdout, child.stderr]) {
      stream.on("data", (text) => {
        log += text;
      });
    }
    const found = await until(variable, () => {
      if (child.exitCode !== null) throw new Error(log);
      return awaited.exec(log);
    });
    return [found[0], stop];
  }

  client() {
    const client = new Redis(join(this.folder, "snowshed.sock"));
    client.on("error", () => {});
    this.#cleanUps.push(() => client.disconnect());
    return client;
  }

  /**
   * @param {Browser} browser
   * @param {BrowserContextOptions} options
   */
  async open(browser, options = {}, link = this.link) {
    const page = await browser.newPage(options);
    this.#cleanUps.push(() => page.close());
    page.setDefaultTimeout(TIMEOUT_MS);
    page.on("pageerror", (error) => this.faults.push(error.message));
    page.on(
      "console",
      (message) => /Content.Security.Policy/i.test(message.text()) && this.faults.push(message.text()),
    );
    page.on("request", (request) => request.url().startsWith(new URL(link).origin) || this.faults.push(request.url()));
    await page.goto(link);
    await page.locator("#rules tbody tr").first().waitFor();
    return page;
  }

  async stop() {
    for (const cleanUp of this.#cleanUps.reverse()) await cleanUp();
  }
}
