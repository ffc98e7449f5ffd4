// Runs a made-up site through three sidecars, which at first only observe. It flushes the cache on the way, and
// photographs the dashboard.
// Usage: node screenshot.js FOLDER [SECONDS]

import { setTimeout as sleep } from "node:timers/promises";
import { launchBrowser, Stage } from "./stage.js";

const [folder, seconds = "300"] = process.argv.slice(2);
const VISITORS = 60;
const SETTINGS = `
[[rule]]
name = "posts"
match = "post:*"
on_outage = "miss"
fleet_max_fills = 40

[[rule]]
name = "front page"
match = "home:*"
stale = "30s"

[[rule]]
name = "feeds"
match = "feed:*"
priority = "optional"
fallback = "[]"
`;

/** @param {number} count */
const popular = (count) => Math.floor(count ** (Math.random() ** 2));

/** @returns {[key: string, ttl: number, queryMs: number]} */
function visit() {
  const roll = Math.random();
  if (roll < 0.2) return [roll < 0.14 ? "home:latest" : "home:trending", 6, 260];
  if (roll < 0.32) return [`feed:tag:${popular(30)}`, 25, 150];
  if (roll < 0.37) return ["menu:main", 600, 5];
  return [`post:${1000 + popular(1200)}`, 600 + Math.floor(Math.random() * 2400), 70];
}

const stage = new Stage();
const browser = await launchBrowser();
let isRunning = true;

/** @param {number} sidecar */
async function browse(sidecar) {
  const client = stage.client(sidecar);
  while (isRunning) {
    const [key, ttl, queryMs] = visit();
    if ((await client.get(key)) === null) {
      await sleep(queryMs * (0.6 + Math.random() ** 3 * 1.6));
      await client.setex(key, ttl, "row ".repeat(1000));
    }
    await sleep(Math.random() * 100);
  }
}

/** A nightly import caches every product at once, with one TTL and no rule. */
async function importProducts() {
  const batch = stage.client().pipeline();
  for (let id = 0; id < 3000; id++) {
    batch.setex(`post:${5000 + id}`, 60 + Math.floor(Math.random() * 3400), "row ".repeat(1000));
    if (id < 520) batch.setex(`product:${id}`, 40 * 60, "row ".repeat(1000));
  }
  await batch.exec();
}

/**
 * A sidecar is named after its host and its socket, which here are one machine and a temporary folder.
 * @param {import("playwright-core").Page} page
 */
async function nameSidecarsAsPods(page) {
  await page.route("**/api/**", async (route) => {
    const response = await route.fetch();
    const body = (await response.text()).replace(/"[^"]*snowshed(\d)\.sock"/g, '"shop-web-$1:6380"');
    await route.fulfill({ response, body });
  });
  await page.reload();
}

try {
  await stage.start(SETTINGS);
  for (const sidecar of [1, 2]) await stage.startSidecar(sidecar);
  await stage.client().call("SNOWSHED", "PROTECT", "*", "OFF");
  const visitors = Array.from({ length: VISITORS }, (_, number) => browse(number % 3));
  await sleep(Number(seconds) * 350);
  await stage.client().call("SNOWSHED", "PROTECT", "*", "RESET");
  await sleep(Number(seconds) * 300);
  await stage.client().flushall();
  await importProducts();
  await sleep(Number(seconds) * 350);
  for (const [name, width, colorScheme] of /** @type {const} */ ([
    ["dashboard", 1280, "light"],
    ["dashboard-dark", 1280, "dark"],
    ["dashboard-phone", 390, "light"],
  ])) {
    const page = await stage.open(browser, { colorScheme, viewport: { width, height: 800 } });
    await nameSidecarsAsPods(page);
    await page.locator("#forecast .bar").first().waitFor();
    await page.locator("#fleet .pill").first().waitFor();
    await page.screenshot({ path: `${folder}/${name}.png`, fullPage: true });
    await page.unrouteAll({ behavior: "wait" });
  }
  isRunning = false;
  await Promise.all(visitors);
} finally {
  await stage.stop();
  await browser.close();
}
