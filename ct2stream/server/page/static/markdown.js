// The server parses Markdown. One request at a time carries every text that has changed.
// For a text that is still growing, it carries only the last blocks.

import {call} from "./api.js";

const PAUSE_MS = 80, PATIENCE_MS = 1000, RETRY_MS = 2000;
const BATCH_CHARACTERS = 30_000, BATCH_TEXTS = 200; // well inside the server's budget

const views = new Map(); // key -> {text, final, blocks: [[first line, node]], wanted}
const waiting = new Set();
let working = false;
let behind = false; // the server is slow or unreachable, so what it has not parsed is shown as plain text
let failedAt = -Infinity;

const fromLine = (text, line) => text.split(/\r\n?|\n/).slice(line).join("\n");

/** The nodes that show `text` now. `onChange` is called when there are better ones. */
export function markdown(key, text, final, onChange) {
  let view = views.get(key);
  if (!view || !text.startsWith(view.text)) {
    view = {text: "", final: false, blocks: [], live: !final};
    views.set(key, view);
  }
  const nodes = view.blocks.map(([, node]) => node);
  if (text && (text !== view.text || final !== view.final)) {
    view.wanted = {text, final};
    waiting.add(view);
    if (!working && performance.now() - failedAt > RETRY_MS) work(onChange);
  }
  if (text === view.text || !(behind || (view.live && !nodes.length))) return nodes;
  return [...nodes.slice(0, -1), ["p", {dir: "auto"}, fromLine(text, view.blocks.at(-1)?.[0] ?? 0)]];
}

/** Lets the next redraw retry at once after a failure. */
export function retry() {
  failedAt = -Infinity;
}

async function work(onChange) {
  working = true;
  await null; // wait for the rest of this redraw, so that its texts join the batch
  while (waiting.size) {
    const start = performance.now();
    const timer = setTimeout(() => {
      behind = true;
      onChange();
    }, PATIENCE_MS);
    behind = await parse(batch()).then(() => false, () => true);
    clearTimeout(timer);
    onChange();
    if (behind) {
      failedAt = performance.now();
      waiting.clear();
    } else {
      // Pause longer after a slow parse, to leave the server's time for the model.
      const pause = Math.min(Math.max(PAUSE_MS, 4 * (performance.now() - start)), PATIENCE_MS);
      await new Promise((resolve) => setTimeout(resolve, pause));
    }
  }
  working = false;
}

function batch() {
  const jobs = [];
  let size = 0;
  for (const view of waiting) {
    if (size > BATCH_CHARACTERS || jobs.length === BATCH_TEXTS) break;
    waiting.delete(view);
    const {text, final} = view.wanted;
    if (text === view.text && final === view.final) continue;
    // The last block may yet join the one before it, and a link's definition may follow its use.
    const kept = final ? [] : view.blocks.slice(0, -2);
    const line = kept.length ? view.blocks[kept.length][0] : 0;
    jobs.push({view, text, final, kept, line, tail: fromLine(text, line)});
    size += jobs.at(-1).tail.length;
  }
  return jobs;
}

async function parse(jobs) {
  if (!jobs.length) return;
  const parsed = await (await call("page/markdown", {texts: jobs.map(({tail}) => tail)})).json();
  jobs.forEach(({view, text, final, kept, line}, index) => {
    const blocks = parsed[index].map(([first, node]) => [line + first, dress(node, true)]);
    Object.assign(view, {text, final, blocks: [...kept, ...blocks]});
  });
}

export function codeBlock(label, children, kind = "") {
  const copy = ["button", {class: "quiet copy", "data-action": "copyCode"}, "Copy"];
  return ["div", {class: `code ${kind}`, dir: "ltr"},
    ["div", {class: "bar"}, ["span", {}, label], copy],
    ["pre", {tabindex: 0}, ["code", {}, ...children]]];
}

// Adds what the page needs to a parsed node. Each top-level block finds its own direction.
function dress(node, top = false) {
  if (typeof node === "string") return node;
  const [tag, given, ...parsed] = node;
  const children = parsed.map((child) => dress(child));
  const attributes = {...given, dir: top && "auto"};
  switch (tag) {
    case "pre": return codeBlock(given.language, children);
    case "code": return [tag, {dir: "ltr"}, ...children];
    case "a": return [tag, {href: given.href, title: given.href, target: "_blank", rel: "noreferrer"}, ...children];
    case "table": return ["div", {...attributes, class: "table", tabindex: 0}, [tag, {}, ...children]];
    default: return [tag, attributes, ...children];
  }
}
