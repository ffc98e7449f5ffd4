// The dashboard's charts and tables, and their history.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { test } from "node:test";
import { promisify } from "node:util";
import { until } from "./stage.js";
import { browser, RULE, shows, start, times } from "./steps.js";

test("traffic reaches the charts and tables, and key names stay text", async (t) => {
  const stage = await start(t);
  const [client, key] = [stage.client(), "page:<img src=x onerror=alert(1)>`雪`"];
  await client.get(key);
  await client.setex(key, 600, "row");
  await times(9, () => client.get(key));
  const page = await stage.open(browser);
  await shows(page, "#hit-rate .figures", "over 5 min90%");
  await shows(page, "#rules tbody tr", /pages.*Healthy.*90%/s);
  for (const table of ["#hot-keys", "#slow-fills"]) await shows(page, `${table} code`, key);
  await shows(page, "#memory", /of 64 MiB.*allkeys-lru/);
  assert.match((await page.locator("#hit-rate .line").getAttribute("d")) ?? "", /^M[\d. LM]+$/);
  assert.equal(await page.locator("main img").count(), 0);
  assert.doesNotMatch(page.url(), /token/);
});

test("a rule and its shapes show what was saved, and why not more", async (t) => {
  // The waiters come late in this short fill, so one of them would otherwise load the row again.
  const stage = await start(t, `${RULE}reload = false\n`);
  const [filler, page] = [stage.client(), await stage.open(browser)];
  await filler.get("page:1");
  const waiters = times(3, () => stage.client().get("page:1"));
  await until("three held reads", async () => (await filler.info("snowshed")).includes("snowshed_reads_held:3"));
  await filler.setex("page:1", 600, "row");
  await waiters;
  await filler.eval("return redis.call('get', KEYS[1])", 1, "page:menu");
  for (const row of [/^pages30 ms1: an unprotected/, /^page:{n}30 ms0$/, /^page:menu00 ms1: an unprotected/]) {
    await shows(page, "#accounts tr", row);
  }
});

test("history from before the start is drawn", async (t) => {
  const time = Math.floor(Date.now() / 1000) - 7200;
  const line = JSON.stringify({ version: 1, time, seconds: 60, rules: { pages: { hits: 75, misses: 25 } } });
  const stage = await start(t, `history = "history.jsonl"\n${RULE}`, { "history.jsonl": `${line}\n` });
  const page = await stage.open(browser);
  await page.getByText("24 h", { exact: true }).click();
  await shows(page, "#hit-rate .figures", "now–over 24 h75%");
  await stage.client().get("page:1");
  await shows(page, "#hit-rate .figures", "now0%over 24 h74.2%");
});

test("after a restart the default view has the last minutes, even with no rule", async (t) => {
  const stage = await start(t, 'history = "history.jsonl"\n');
  const client = stage.client();
  await client.set("page:1", "row");
  await times(100, (number) => client.get(`page:${number % 4}`));
  await shows(await stage.open(browser), "#hit-rate .figures", "over 5 min25%");
  await stage.sidecars[0].stop("SIGINT");
  await shows(await stage.open(browser, {}, await stage.startSidecar(0)), "#hit-rate .figures", "over 5 min25%");
});

test("with no rule, the traffic shows, with a command that works", async (t) => {
  const stage = await start(t, "");
  const client = stage.client();
  await client.set("page:1", "row");
  await times(100, (number) => client.get(`page:${number % 4}`));
  const page = await stage.open(browser);
  await shows(page, "#hit-rate .figures", "over 5 min25%");
  const [, ...words] = (await page.locator("#notices code").first().innerText()).split(" ");
  const { stdout } = await promisify(execFile)(process.env.SNOWSHED ?? "", [...words, "--for", "1s"]);
  assert.notEqual(stdout, "");
});

test("a key that gets nil for a stale value has missed", async (t) => {
  const stage = await start(t, `${RULE}stale = "60s"\n`);
  const client = stage.client();
  await client.psetex("page:1", 1, "row");
  await until("its expiry", async () => (await client.pttl("page:1")) === -2);
  assert.equal(await client.get("page:1"), null);
  await shows(await stage.open(browser), "#hot-keys tr", /page:1pages0%/);
});

test("a rule shows the fleet's limit on fills, and who is queued for it", async (t) => {
  const stage = await start(t, `${RULE}fleet_max_fills = 2\n`);
  const page = await stage.open(browser);
  times(5, (number) => stage.client().get(`page:${number}`)).catch(() => {});
  await shows(page, "#rules tbody tr", "2 of 2, 3 queued");
});
