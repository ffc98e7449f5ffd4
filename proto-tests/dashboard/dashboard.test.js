// The dashboard in headless Chromium, against a real sidecar and Redis.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { once } from "node:events";
import { createServer } from "node:http";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";
import { launchBrowser, Stage, until } from "./stage.js";

/**
 * @import {AddressInfo} from "node:net"
 * @import {TestContext} from "node:test"
 * @import {Page} from "playwright-core"
 */

const RULE = "[[rule]]\nname = 'pages'\nmatch = 'page:*'\nwait = '60s'\nlease = '60s'\n";
const STRICT = "[[rule]]\nname = 'pages'\nmatch = 'page:*'\nmax_miss_rate = '1/s'\nwait = '0s'\noverflow = 'error'\n";
const browser = await launchBrowser();
after(() => browser.close());

/** @type {(t: TestContext, settings?: string, files?: Record<string, string>, isCluster?: boolean) => Promise<Stage>} */
function start(t, settings = RULE, files = {}, isCluster = false) {
  const stage = new Stage();
  t.after(async () => {
    await stage.stop();
    assert.deepEqual(stage.faults, []);
  });
  return stage.start(settings, files, isCluster);
}

/** @type {(page: Page, selector: string, text: string | RegExp) => Promise<void>} */
const shows = (page, selector, text) => page.locator(selector, { hasText: text }).first().waitFor();

/** @type {(page: Page, name: string) => Promise<void>} */
const press = (page, name) => page.getByRole("button", { name, exact: true }).click();

/** @type {<T>(count: number, make: (number: number) => Promise<T>) => Promise<T[]>} */
const times = (count, make) => Promise.all(Array.from({ length: count }, (_, number) => make(number)));

/** @type {(t: TestContext, html: string, paths?: string[], status?: number) => Promise<string>} */
async function site(t, html, paths = [], status = 200) {
  const server = createServer((request, response) => {
    paths.push(request.url ?? "");
    response.writeHead(status, { "Content-Type": "text/html", Connection: "close" }).end(html);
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

test("without the token there are figures, but no key names or buttons", async (t) => {
  const stage = await start(t, `admin_token = "open-sesame"\n${RULE}`);
  await stage.client().get("page:private");
  const page = await stage.open(browser);
  await shows(page, "#rules", "pages");
  assert.doesNotMatch(await page.content(), /page:private/);
  assert.deepEqual(await page.locator("button:enabled:visible").allInnerTexts(), ["Unlock"]);
  for (const [token, selector, text] of [
    ["wrong", "#unlock.red", "Wrong token"],
    ["open-sesame", "#hot-keys", "page:private"],
  ]) {
    await page.locator("#token").fill(token);
    await press(page, "Unlock");
    await shows(page, selector, text);
  }
});

test("degrading waits for its confirmation, and can be undone", async (t) => {
  // Readers of one key wait to see whether the first error leads to a fill, which here it never does.
  const stage = await start(t, RULE.replace("wait = '60s'", "wait = '0s'"));
  const [client, page] = [stage.client(), await stage.open(browser)];
  await client.setex("page:0", 600, "row");
  await press(page, "Degrade…");
  await shows(page, "#outcome.red", "will get errors");
  await press(page, "Cancel");
  assert.equal(await client.get("page:1"), null);
  await press(page, "Degrade…");
  await press(page, "Degrade");
  await shows(page, "#notices", /Degraded.*errors/);
  await page.keyboard.press("Enter");
  await shows(page, ":focus", "Restore…");
  await times(8, () => assert.rejects(client.get("page:2"), /degraded/));
  await client.get("page:0");
  await shows(page, "#hit-rate .figures", "over 5 min10%");
  await shows(page, "#shielded .figures", "errors/s");
  await shows(page, "#hot-keys tr", /page:2pages0%/);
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
  await shows(page, "#notices", "Avalanche risk in 45 min");
  await shows(page, "#notices code", "page:*");
  await press(page, "Spread them…");
  await page.getByLabel("Over (seconds)").fill("120");
  assert.ok((await client.ttl("page:7")) > 1800);
  await press(page, "Expire keys");
  await shows(page, "#outcome", "500 changed");
  assert.ok((await client.ttl("page:7")) <= 120);
  await shows(page, "#notices", "Healthy");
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
  await shows(page, "#notices .green", /Warm-up finished 2 of 2/);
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
  await stage.servers[0].stop();
  await shows(page, "#notices", "Redis is down");
  await shows(page, "#facts", "BreakerOpen");
  await stage.sidecars[0].stop();
  await shows(page, "#notices", "No answer");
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

test("keys from before a roll-out are spread once their risk is accepted", async (t) => {
  const stage = await start(t, `${RULE}stale = "60s"\n`);
  const direct = stage.direct();
  await times(2000, (number) => direct.setex(`page:${number}`, 630, "row"));
  const page = await stage.open(browser);
  await shows(page, "#notices", /Avalanche risk in \d+ min/);
  await press(page, "Soft expiry…");
  await page.getByLabel("Pattern").fill("page:*");
  await press(page, "Expire keys");
  await shows(page, "#outcome.orange", /0 changed, 2000 skipped.*might be locks/);
  await page.getByLabel("Also plain strings").check();
  await press(page, "Expire keys");
  await shows(page, "#outcome.green", "2000 changed");
  await shows(page, "#notices", "Healthy");
});

test("a wave in the coming minute is a risk, and short TTLs are not", async (t) => {
  const stage = await start(t);
  const direct = stage.direct();
  // They are written again for each look, or on a slow machine they would be gone.
  const write = (/** @type {(number: number) => number} */ ttl) =>
    times(300, (number) => direct.setex(`page:${number}`, ttl(number), "row"));
  const page = await stage.open(browser);
  for (const [ttl, expected] of /** @type {const} */ ([
    [(/** @type {number} */ number) => 1 + (number % 40), "Healthy"],
    [(/** @type {number} */ number) => 1 + (number % 120), "Healthy"],
    [() => 55, "Avalanche risk within a minute"],
  ])) {
    await until(expected, async () => {
      await write(ttl);
      await page.reload();
      await shows(page, "#forecast-note", "counted");
      const hasKeys = (await page.locator("#forecast .bar").count()) > 0;
      return hasKeys && (await page.locator("#notices").innerText()).includes(expected);
    });
  }
});

test("a frozen or stopped Redis shows with no traffic, and degrading still works", async (t) => {
  const stage = await start(t);
  const page = await stage.open(browser);
  await shows(page, "#memory", "of 64 MiB");
  stage.servers[0].signal("SIGSTOP");
  await shows(page, "#notices .red", "Redis is down");
  stage.servers[0].signal("SIGCONT");
  await shows(page, "#notices", "Healthy");
  await stage.servers[0].stop();
  await shows(page, "#facts", /StateDown.*Keys–/);
  await press(page, "Degrade…");
  await press(page, "Degrade");
  await shows(page, "#outcome.orange", "degraded on this sidecar");
});

test("a restart leaves no old figures, and a failure is put in words", async (t) => {
  const stage = await start(t);
  await stage.client().set("page:1", "row");
  const page = await stage.open(browser);
  await shows(page, "#facts", "Keys1");
  await stage.sidecars[0].stop();
  await shows(page, "#notices", /No answer.*The figures are from/);
  await press(page, "Degrade…");
  await press(page, "Degrade");
  await shows(page, "#outcome.red", "The sidecar did not answer");
  await stage.startSidecar(0, new URL(stage.link).host);
  await shows(page, "#unlock", "Wrong token");
  await shows(page, "#facts", "Keys–");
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

test("an automatic warm-up shows its progress, and that it was cut short", async (t) => {
  const urls = Array.from({ length: 2000 }, (_, number) => `/${number}\n`).join("");
  const stage = await start(t, `${RULE}[warm]\nbase = "${await site(t, "")}"\nurls = "urls"\n`, { urls });
  const [direct, page] = [stage.direct(), await stage.open(browser)];
  await direct.flushall();
  await shows(page, "#notices", /Automatic warm-up under way \d+ of 2000/);
  // With no sidecar able to claim the next one, this one stays the last.
  await direct.acl("SETUSER", "default", "-set");
  await direct.flushall();
  await shows(page, "#notices .orange", /cut short \d+ of 2000/);
});

test("in a Cluster, one sidecar's page acts on another, and shows every primary", async (t) => {
  const stage = await start(t, RULE, {}, true);
  const [first, second] = [await stage.open(browser), await stage.open(browser, {}, await stage.startSidecar(1))];
  const client = stage.client(1);
  await times(300, (number) => client.setex(`page:${number}`, 86_400, "row"));
  await press(first, "Soft expiry…");
  await first.getByLabel("Pattern").fill("page:*");
  await first.getByLabel("Over (seconds)").fill("3000");
  await press(first, "Expire keys");
  await shows(first, "#outcome.green", "300 changed");
  await press(first, "Close");
  await until("three primaries", async () => (await first.locator("#memory progress").count()) === 3);

  await press(first, "Degrade…");
  await press(first, "Degrade");
  await shows(second, "#notices", "Degraded");
  await assert.rejects(client.get("page:new"), /degraded/);
  stage.servers[1].signal("SIGSTOP");
  for (const page of [first, second]) await shows(page, "#notices .red", "Redis is down");
});

test("the switch reaches another sidecar, is plain to see, and gives a comparison", async (t) => {
  const stage = await start(t, `observe = true\n${RULE}`);
  const [first, second] = [await stage.open(browser), await stage.open(browser, {}, await stage.startSidecar(1))];
  const [filler, ...others] = Array.from({ length: 10 }, () => stage.client(1));
  const crowd = async (/** @type {string} */ key, /** @type {number} */ held) => {
    await filler.get(key);
    const reads = Promise.all(others.map((client) => client.get(key)));
    const info = () => stage.client(1).info("snowshed");
    await (held ? until("held reads", async () => (await info()).includes(`reads_held:${held}`)) : reads);
    for (const client of held ? [filler] : [filler, ...others]) await client.setex(key, 600, "row");
    await reads;
    await times(90, () => filler.get(key));
  };
  await shows(second, "#notices", /Observing pages/);
  await crowd("page:1", 0);
  await shows(first, "#comparison", /would have saved 9 queries/);

  await press(first, "Switch on…");
  await press(first, "Switch on");
  await press(first, "Close");
  await shows(second, "#notices", /Switched on pages.*by order/);
  await crowd("page:2", 9);
  await shows(first, "#comparison", /Estimate: 9 queries saved.*Off.*100100\.0.*On.*10010\.0/s);

  await filler.get("page:3");
  const held = others[0].get("page:3");
  await press(first, "Off…");
  await press(first, "Switch off");
  await press(first, "Close");
  assert.equal(await held, null);
  await shows(second, "#rules", "Switched off");
  assert.doesNotMatch(await second.locator("#notices").innerText(), /Healthy/);
  await press(second, "Follow the settings…");
  await press(second, "Follow the settings");
  await shows(first, "#notices", /Observing pages/);
});

test("the fleet shows its totals, and names a sidecar in trouble, with other rules or gone", async (t) => {
  const stage = await start(t, RULE, { "strict.toml": STRICT });
  await stage.startSidecar(1);
  await stage.startSidecar(2, undefined, "strict.toml");
  await stage.client(1).set("page:1", "row");
  await Promise.all([0, 1].map((sidecar) => times(30, () => stage.client(sidecar).get("page:1"))));
  const page = await stage.open(browser);
  await shows(page, "#fleet .figures", "sidecars3reads60");
  await shows(page, "#notices", /any of 3 sidecars.*Other rules.*snowshed2/s);

  await stage.sidecars[1].stop();
  await stage.write("strict.toml", "nonsense");
  stage.sidecars[2].signal("SIGHUP");
  const client = stage.client(2);
  await until("trouble elsewhere", async () => {
    await times(10, () => client.get(`page:${Math.random()}`).catch(() => {}));
    return /Trouble elsewhere.*snowshed2.*turned away under pages/.test(await page.locator("#notices").innerText());
  });
  await shows(page, "#notices", /Reload failed.*snowshed2.*strict.toml/);
  await page.locator("#notices", { hasText: /Gone.*snowshed1/ }).waitFor({ timeout: 60_000 });
  await shows(page, "#fleet tr", /snowshed1.*Gone/);
  assert.doesNotMatch(await page.locator("#notices").innerText(), /Healthy/);
});

test("reads that are turned away are not healthy, nor are those that an outage fails", async (t) => {
  const stage = await start(t, STRICT);
  const [client, page] = [stage.client(), await stage.open(browser)];
  await times(50, (number) => client.get(`page:${number}`).catch(() => {}));
  await shows(page, "#notices .red", /Reads turned away.*of 50 recent reads.*max_miss_rate/);
  await stage.servers[0].stop();
  await shows(page, "#rules tbody tr", "Redis is down");
});

test("one flush is one notice, and is mentioned with no traffic at all", async (t) => {
  const rules = ["a", "b", "c", "d"];
  const stage = await start(t, rules.map((name) => `[[rule]]\nmatch = '${name}:*'\n`).join(""));
  const [client, page] = [stage.client(), await stage.open(browser)];
  await stage.direct().flushall();
  await shows(page, "#notices", /Flushed That was noticed/);
  await Promise.all(rules.map((name) => times(30, (number) => client.get(`${name}:${number}`))));
  await shows(page, "#notices .red", /Flushed Under a:\*, b:\*, c:\* and 1 more/);
  assert.equal(await page.locator("#notices .notice").count(), 1);
});

test("a rule that slow fills have degraded says so", async (t) => {
  const stage = await start(t, `slow_fill = "1ms"\n${RULE}priority = "optional"\n[[rule]]\nmatch = "post:*"\n`);
  const [client, page] = [stage.client(), await stage.open(browser)];
  await until("the reason", async () => {
    const key = `post:${Math.floor(Math.random() * 1e9)}`;
    await client.get(key);
    await sleep(20);
    await client.setex(key, 600, "row");
    return /Degraded.*longer than the slow_fill of 1 ms/.test(await page.locator("#notices").innerText());
  });
});

test("a rule shows the fleet's limit on fills, and who is queued for it", async (t) => {
  const stage = await start(t, `${RULE}fleet_max_fills = 2\n`);
  const page = await stage.open(browser);
  times(5, (number) => stage.client().get(`page:${number}`)).catch(() => {});
  await shows(page, "#rules tbody tr", "2 of 2, 3 queued");
});

test("a warm-up can be stopped, and has failed if every page has", async (t) => {
  const urls = Array.from({ length: 2000 }, (_, number) => `/${number}\n`).join("");
  const stage = await start(t, `${RULE}[warm]\nbase = "${await site(t, "", [], 500)}"\nurls = "urls"\n`, { urls });
  const page = await stage.open(browser);
  const confirm = async (/** @type {string[]} */ ...buttons) => {
    for (const name of [...buttons, "Close"]) await press(page, name);
  };
  await confirm("Warm up…", "Start warm-up");
  await confirm("Stop…", "Stop warm-up");
  await shows(page, "#notices", /Warm-up stopped \d+ of 2000/);
  await stage.write("urls", "/\n/about\n");
  await confirm("Warm up…", "Start warm-up");
  await shows(page, "#notices .red", /Warm-up failed 2 of 2.*500/);
});

test("no figure is cut off at any width, and every tone can be read", async (t) => {
  const stage = await start(t);
  for (const colorScheme of /** @type {const} */ (["light", "dark"])) {
    const page = await stage.open(browser, { colorScheme });
    for (const width of [320, 700, 980, 1120]) {
      await page.setViewportSize({ width, height: 800 });
      const isCut = (/** @type {Element[]} */ all) => all.some((box) => box.scrollHeight > box.clientHeight);
      assert.equal(await page.$$eval(".figures", isCut), false);
    }
    const contrasts = await page.evaluate(() => {
      const canvas = /** @type {CanvasRenderingContext2D} */ (document.createElement("canvas").getContext("2d"));
      const luminance = (/** @type {string} */ colour) => {
        canvas.fillStyle = colour;
        canvas.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((v) => ((v / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
      };
      return ["blue", "green", "orange", "violet", "red"].map((tone) => {
        const pill = Object.assign(document.createElement("span"), { className: `pill ${tone}` });
        const { color, backgroundColor } = getComputedStyle(document.body.appendChild(pill));
        return Math.exp(Math.abs(Math.log(luminance(color) / luminance(backgroundColor))));
      });
    });
    assert.ok(Math.min(...contrasts) >= 4.5, `${contrasts}`);
  }
});
