// Redis, sidecars and a browser of one test's own, all on loopback.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtemp, rm, writeFile } from "node:fs/promises";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { Redis } from "ioredis";
import { chromium } from "playwright-core";

/**
 * @import {AddressInfo} from "node:net"
 * @import {Browser, BrowserContextOptions} from "playwright-core"
 */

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

/** @typedef {{found: string, stop: (signal?: NodeJS.Signals) => Promise<void>, signal: (name: NodeJS.Signals) => void}} Program */

async function freePort() {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = /** @type {AddressInfo} */ (server.address());
  await once(server.close(), "close");
  return port;
}

export class Stage {
  /** @type {(() => unknown)[]} */
  #cleanUps = [];
  #upstream = "";
  folder = "";
  /**
   * Script errors, refusals by the page's own policy, and requests to anywhere else.
   * @type {string[]}
   */
  faults = [];
  /** @type {Program[]} */
  servers = [];
  /**
   * What was found of each is its dashboard's link.
   * @type {Program[]}
   */
  sidecars = [];

  get link() {
    return this.sidecars[0].found;
  }

  /**
   * Starts one sidecar, and a Redis or a Cluster of three.
   * @param {string} settings
   * @param {Record<string, string>} files
   */
  async start(settings, files = {}, isCluster = false) {
    this.folder = await mkdtemp(join(tmpdir(), "snowshed-"));
    this.#cleanUps.push(() => rm(this.folder, { recursive: true }));
    for (const [name, text] of Object.entries({ ...files, "snowshed.toml": settings })) {
      await this.write(name, text);
    }
    this.#upstream = isCluster ? await this.#startCluster() : `unix://${this.folder}/redis0.sock`;
    if (!isCluster) await this.startRedis(0);
    await this.startSidecar(0);
    return this;
  }

  /**
   * @param {string} name
   * @param {string} text
   */
  write(name, text) {
    return writeFile(join(this.folder, name), text);
  }

  /** @param {number} number */
  async startRedis(number, more = "--port 0") {
    const flags = `--unixsocket redis${number}.sock --maxmemory 64mb --maxmemory-policy allkeys-lru ${more}`;
    this.servers[number] = await this.#run("REDIS_SERVER", [...flags.split(" "), "--save", ""], /ready to accept/i);
  }

  async #startCluster() {
    /** @type {Redis[]} */
    const nodes = [];
    let port = 0;
    for (const [number, slots] of ["0 5460", "5461 10922", "10923 16383"].entries()) {
      port = await freePort();
      const bus = await freePort();
      const cluster = `--cluster-enabled yes --cluster-port ${bus} --cluster-config-file nodes${number}.conf`;
      await this.startRedis(number, `--bind 127.0.0.1 --port ${port} ${cluster}`);
      for (const node of nodes) await node.call("CLUSTER", "MEET", "127.0.0.1", port, bus);
      nodes.push(this.direct(number));
      await nodes[number].call("CLUSTER", "ADDSLOTSRANGE", ...slots.split(" "));
    }
    for (const node of nodes) await until("the Cluster", async () => (await node.cluster("INFO")).includes("state:ok"));
    return `redis+cluster://127.0.0.1:${port}`;
  }

  /** @param {number} number */
  async startSidecar(number, admin = "127.0.0.1:0", config = "snowshed.toml") {
    const addresses = ["--listen", `unix://${this.folder}/snowshed${number}.sock`, "--admin", admin];
    const flags = [...addresses, "--upstream", this.#upstream, "--config", config];
    this.sidecars[number] = await this.#run("SNOWSHED", flags, /http:\S+(?=\n)/);
    return this.sidecars[number].found;
  }

  /**
   * Runs the program that a variable names, until its output has what is awaited.
   * @param {string} variable
   * @param {string[]} flags
   * @param {RegExp} awaited
   * @returns {Promise<Program>}
   */
  async #run(variable, flags, awaited) {
    const child = spawn(process.env[variable] ?? variable, flags, { cwd: this.folder, env: {} });
    const exit = once(child, "exit");
    const stop = async (/** @type {NodeJS.Signals} */ signal = "SIGKILL") => {
      child.kill(signal);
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
    return { found: found[0], stop, signal: (name) => child.kill(name) };
  }

  client(sidecar = 0) {
    return this.#connect(`snowshed${sidecar}.sock`);
  }

  direct(server = 0) {
    return this.#connect(`redis${server}.sock`);
  }

  /** @param {string} socket */
  #connect(socket) {
    const client = new Redis(join(this.folder, socket));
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
