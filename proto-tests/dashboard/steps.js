// What the dashboard's tests share: one headless Chromium, and the steps that they take with it.

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { after } from "node:test";
import { launchBrowser, Stage } from "./stage.js";

/**
 * @import {AddressInfo} from "node:net"
 * @import {TestContext} from "node:test"
 * @import {Page} from "playwright-core"
 */

export const RULE = "[[rule]]\nname = 'pages'\nmatch = 'page:*'\nwait = '60s'\nlease = '60s'\n";
export const STRICT =
  "[[rule]]\nname = 'pages'\nmatch = 'page:*'\nmax_miss_rate = '1/s'\nwait = '0s'\noverflow = 'error'\n";
export const browser = await launchBrowser();
after(() => browser.close());

/** @type {(t: TestContext, settings?: string, files?: Record<string, string>, isCluster?: boolean) => Promise<Stage>} */
export function start(t, settings = RULE, files = {}, isCluster = false) {
  const stage = new Stage();
  t.after(async () => {
    await stage.stop();
    assert.deepEqual(stage.faults, []);
  });
  return stage.start(settings, files, isCluster);
}

/** @type {(page: Page, selector: string, text: string | RegExp) => Promise<void>} */
export const shows = (page, selector, text) => page.locator(selector, { hasText: text }).first().waitFor();

/** @type {(page: Page, name: string) => Promise<void>} */
export const press = (page, name) => page.getByRole("button", { name, exact: true }).click();

/** @type {<T>(count: number, make: (number: number) => Promise<T>) => Promise<T[]>} */
export const times = (count, make) => Promise.all(Array.from({ length: count }, (_, number) => make(number)));

/** @type {(t: TestContext, html: string, paths?: string[], status?: number) => Promise<string>} */
export async function site(t, html, paths = [], status = 200) {
  const server = createServer((request, response) => {
    paths.push(request.url ?? "");
    response.writeHead(status, { "Content-Type": "text/html", Connection: "close" }).end(html);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close());
  return `http://127.0.0.1:${/** @type {AddressInfo} */ (server.address()).port}`;
}
