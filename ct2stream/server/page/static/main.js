"use strict";
const $ = (id) => document.getElementById(id);
const STORE = "ct2stream:" + location.pathname;
let turns = [];  // {question, replies: [{text, figures}], chosen}
let running = null;

// Text from the user or the model only ever goes in through textContent.
function add(parent, tag, className, text = "") {
  const node = Object.assign(document.createElement(tag), {className, textContent: text, dir: "auto"});
  parent.append(node);
  return node;
}

function save() {
  try { localStorage.setItem(STORE, JSON.stringify(turns)); } catch { /* storage is off or full */ }
}

function complain(message) {
  $("error").textContent = message;
  $("error").hidden = !message;
}

// Adds a turn to the log, and returns the function that brings it up to date.
function show(turn) {
  add($("log"), "div", "question", turn.question);
  const row = add($("log"), "div", "replies");
  const cards = turn.replies.map((_, index) => {
    const card = add(row, "article", "reply");
    const text = add(card, "div", "text");
    const footer = add(card, "footer", "");
    const figures = add(footer, "span", "figures");
    const pick = add(footer, "button", "pick");
    pick.hidden = turn.replies.length === 1;
    pick.onclick = () => { turn.chosen = index; refresh(); save(); };
    return {card, text, figures, pick};
  });
  function refresh() {
    const log = $("log");
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
    cards.forEach(({card, text, figures, pick}, index) => {
      const reply = turn.replies[index];
      if (text.textContent !== reply.text) text.textContent = reply.text;
      figures.textContent = reply.figures;
      pick.disabled = card.classList.toggle("chosen", index === turn.chosen);
      pick.textContent = pick.disabled ? "In use" : "Use this";
    });
    if (following) log.scrollTop = log.scrollHeight;
  }
  refresh();
  $("log").scrollTop = $("log").scrollHeight;
  return refresh;
}

function showAll() {
  $("log").replaceChildren();
  turns.forEach(show);
}

async function call(path, options = {}) {
  const headers = {"Content-Type": "application/json"};
  if ($("key").value) headers.Authorization = "Bearer " + $("key").value;
  const response = await fetch(path, {...options, headers});
  if (response.status === 401) {
    $("key-row").hidden = false;
    throw new Error("This server needs its API key. Enter it below.");
  }
  if (!response.ok) {
    const body = await response.json().catch(() => ({}));
    throw new Error(body.error?.message ?? `The server answered ${response.status}.`);
  }
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const {value, done} = await reader.read();
    if (done) throw new Error("The connection ended before the reply did.");
    const blocks = (rest + value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      if (block === "data: [DONE]") return;
      const event = JSON.parse(block.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

async function stream(turn, messages, refresh, signal) {
  const start = performance.now();
  const clocks = turn.replies.map(() => ({tokens: 0}));
  const body = JSON.stringify({
    messages, n: turn.replies.length, stream: true, truncate: "oldest", boundary: "token",
    temperature: Number($("temperature").value), max_tokens: Number($("limit").value),
    logprobs: true,  // they say how many tokens each piece took
  });
  for await (const event of events(await call("v1/chat/completions", {method: "POST", body, signal}))) {
    const choice = event.choices[0], reply = turn.replies[choice.index], clock = clocks[choice.index];
    const now = performance.now(), tokens = choice.logprobs?.content.length ?? 0;
    reply.text += choice.delta.content ?? "";
    if (clock.first) clock.tokens += tokens;
    else if (tokens) clock.first = now;
    else continue;
    const parts = [`first token ${((clock.first - start) / 1000).toFixed(2)}\u00a0s`];
    if (clock.tokens && now > clock.first) {
      parts.push(`${(1000 * clock.tokens / (now - clock.first)).toFixed(1)}\u00a0tokens/s`);
    }
    if (choice.finish_reason === "length") parts.push("cut at the limit");
    reply.figures = parts.join(" \u00b7 ");
    refresh();
  }
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = $("clear").disabled = Boolean(running);
  $("stop").hidden = !running;
  $("log").ariaBusy = String(Boolean(running));
}

$("form").onsubmit = async (event) => {
  event.preventDefault();
  const question = $("message").value;
  if (running || !question.trim()) return;
  const messages = turns.flatMap((turn) => [
    {role: "user", content: turn.question},
    {role: "assistant", content: turn.replies[turn.chosen].text},
  ]).concat({role: "user", content: question});
  const replies = Array.from({length: Number($("count").value)}, () => ({text: "", figures: ""}));
  const turn = {question, replies, chosen: 0};
  turns.push(turn);
  $("message").value = "";
  complain("");
  setRunning(new AbortController());
  try {
    await stream(turn, messages, show(turn), running.signal);
  } catch (error) {
    if (error.name !== "AbortError") complain(error.message);
    if (!replies.some((reply) => reply.text)) {  // nothing came: give the message back
      turns.pop();
      showAll();
      $("message").value = [question, $("message").value].filter(Boolean).join("\n");
    }
  }
  setRunning(null);
  save();
};
$("message").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    $("form").requestSubmit();
  }
};
$("stop").onclick = () => { running?.abort(); $("message").focus(); };
$("clear").onclick = () => { turns = []; save(); showAll(); complain(""); $("message").focus(); };
addEventListener("pagehide", () => running && save());

async function nameModel() {
  try {
    $("model").textContent = (await (await call("v1/models")).json()).data[0].id;
    complain("");
  } catch (error) {
    complain(error.message);
  }
}
$("key").onchange = nameModel;
try {
  turns = JSON.parse(localStorage.getItem(STORE)) ?? [];
  showAll();
} catch {
  turns = [];
  showAll();
}
nameModel();
