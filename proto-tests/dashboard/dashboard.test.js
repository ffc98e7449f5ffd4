// The dashboard in headless Chromium, against a real sidecar and Redis.

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { after, test } from "node:test";
import { launchBrowser, Stage, until } from "./stage.js";

/**
 * @import {AddressInfo} from "node:net"
 * @import {TestContext} from "node:test"
 * @import {Page} from "playwright-core"
 */

const RULE = "[[rule]]\nname = 'pages'\nmatch = 'page:*'\nwait = '60s'\nlease = '60s'\n";
const browser = await launchBrowser();
after(() => browser.close());

/** @type {(t: TestContext, settings?: string, files?: Record<string, string>) => Promise<Stage>} */
function start(t, settings = RULE, files = {}) {
  const stage = new Stage();
  t.after(async () => {
    await stage.stop();
    assert.deepEqual(stage.faults, []);
  });
  return stage.start(settings, files);
}

/** @type {(page: Page, selector: string, text: string | RegExp) => Promise<void>} */
const shows = (page, selector, text) => page.locator(selector, { hasText: text }).first().waitFor();

/** @type {(page: Page, name: string) => Promise<void>} */
const press = (page, name) => page.getByRole("button", { name, exact: true }).click();

/** @type {<T>(count: number, make: (number: number) => Promise<T>) => Promise<T[]>} */
const times = (count, make) => Promise.all(Array.from({ length: count }, (_, number) => make(number)));

/** @type {(t: TestContext, html: string, paths?: string[]) => Promise<string>} */
async function site(t, html, paths = []) {
  const server = createServer((request, response) => {
    paths.push(request.url ?? "");
    response.writeHead(200, { "Content-Type": "text/html", Connection: "close" }).end(html);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close());
  return `http://127.0.0.1:${/** @type {AddressInfo} */ (server.address()).port}`;
}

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

test("without the token there are figures, but no key names or buttons", async (t) => {
  const stage = await start(t, `admin_token = "open-sesame"\n${RULE}`);
  await stage.client().get("page:private");
  const page = await stage.open(browser);
  await shows(page, "#rules", "pages");
  assert.doesNotMatch(await page.content(), /page:private/);
  assert.deepEqual(await page.locator("button:enabled:visible").allInnerTexts(), ["Unlock"]);
  for (const [token, selector, text] of [
    ["wrong", "#unlock", "not this sidecar's"],
    ["open-sesame", "#hot-keys", "page:private"],
  ]) {
    await page.locator("#token").fill(token);
    await press(page, "Unlock");
    await shows(page, selector, text);
  }
});

test("degrading waits for its confirmation, and can be undone", async (t) => {
  const stage = await start(t);
  const [client, page] = [stage.client(), await stage.open(browser)];
  await press(page, "Degrade…");
  await press(page, "Cancel");
  assert.equal(await client.get("page:1"), null);
  await press(page, "Degrade…");
  await press(page, "Degrade");
  await press(page, "Close");
  await shows(page, "#notices", "Degraded");
  await assert.rejects(client.get("page:2"), /degraded/);
  await press(page, "Restore…");
  await press(page, "Restore");
  await shows(page, "#outcome", "restored");
  assert.equal(await client.get("page:3"), null);
});

test("a wave of expiries is forecast, and a soft expiry spreads it", async (t) => {
  const stage = await start(t, `${RULE}jitter = "1s"\nstale = "60s"\n`);
  const client = stage.client();
  await times(500, (number) => client.setex(`page:${number}`, 45 * 60 + 50, "row"));
  const page = await stage.open(browser);
  await shows(page, "#forecast-note", "Avalanche risk in 45 min");
  await press(page, "Soft expiry…");
  await page.getByLabel("Pattern").fill("page:*");
  await page.getByLabel("Over (seconds)").fill("1800");
  assert.ok((await client.ttl("page:7")) > 1800);
  await press(page, "Expire keys");
  await shows(page, "#outcome", "Keys changed: 500");
  assert.ok((await client.ttl("page:7")) <= 1800);
  await until("the bars to spread", async () => (await page.locator("#forecast .bar").count()) > 20);
});

test("warm-up requests the pages once it is confirmed", async (t) => {
  /** @type {string[]} */
  const paths = [];
  const base = await site(t, "", paths);
  const stage = await start(t, `${RULE}[warm]\nbase = "${base}"\nurls = "urls"\n`, { urls: "/\n/about\n" });
  const page = await stage.open(browser);
  await press(page, "Warm up…");
  assert.equal(paths.length, 0);
  await press(page, "Start warm-up");
  await shows(page, "#outcome", "Pages requested: 2");
  assert.deepEqual(paths, ["/", "/about"]);
});

test("another site's page can neither press a button nor frame the dashboard", async (t) => {
  const stage = await start(t, `admin_token = "known"\n${RULE}`);
  const page = await browser.newPage();
  t.after(() => page.close());
  await page.goto(await site(t, `<iframe src="${stage.link}"></iframe>`));
  await page.evaluate(async (link) => {
    const order = { method: "POST", body: '{"rule":"pages","on":true}', headers: { Authorization: "Bearer known" } };
    await Promise.allSettled([
      fetch(`${link}api/degrade`, order),
      fetch(`${link}api/degrade`, { ...order, mode: "no-cors" }),
    ]);
  }, stage.link);
  assert.equal(await stage.client().get("page:1"), null);
  assert.equal(await page.frameLocator("iframe").locator("#rules").count(), 0);
});

test("trouble is named: a breakdown, an outage, and a sidecar that is gone", async (t) => {
  const stage = await start(t, `${RULE}on_outage = "miss"\n`);
  const page = await stage.open(browser);
  await shows(page, "#facts", "BreakerClosed");
  await stage.client().get("page:home");
  times(30, () => stage.client().get("page:home")).catch(() => {});
  await shows(page, "#notices", /Breakdown.*page:home.*no old value/);
  await stage.stopRedis();
  await shows(page, "#notices", "Redis is down");
  await shows(page, "#facts", "BreakerOpen");
  await stage.stopSidecar();
  await shows(page, "#notices", "No answer");
});

test("history from before the start is drawn", async (t) => {
  const time = Math.floor(Date.now() / 1000) - 7200;
  const line = JSON.stringify({ version: 1, time, seconds: 60, rules: { pages: { hits: 75, misses: 25 } } });
  const stage = await start(t, `history = "history.jsonl"\n${RULE}`, { "history.jsonl": `${line}\n` });
  const page = await stage.open(browser);
  await page.getByText("24 h", { exact: true }).click();
  await shows(page, "#hit-rate .figures", "over 24 h75%");
});

test("it fits a phone, and follows the colour scheme", async (t) => {
  const stage = await start(t, RULE.replace("pages", "a-long-name-".repeat(6)));
  await stage.client().get(`page:${"x".repeat(300)}`);
  const lightness = [];
  for (const colorScheme of /** @type {const} */ (["light", "dark"])) {
    const page = await stage.open(browser, { colorScheme, viewport: { width: 360, height: 740 } });
    await shows(page, "#hot-keys", "page:xxx");
    const overflowing = await page.$$eval("html, .card", (all) =>
      all.filter((box) => box.scrollWidth > box.clientWidth),
    );
    assert.equal(overflowing.length, 0);
    const background = await page.evaluate(() => getComputedStyle(document.body).backgroundColor);
    lightness.push(Number(/\d+/.exec(background)) > 128);
  }
  assert.deepEqual(lightness, [true, false]);
});
