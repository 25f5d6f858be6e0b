// Asking the model. While it answers, `chat.run` is set; any number of conversations may have one.

import {call, chunks} from "./api.js";
import {retry} from "./markdown.js";
import {checkServed, listModels, modelOf, served} from "./models.js";
import * as store from "./store.js";
import {hasOutput, messages, newReply, openCall, remember} from "./turns.js";

const SAVE_MS = 1000;
const FIXED = {
  stream: true,
  boundary: "token",
  truncate: "oldest",
  separate_reasoning: true,
};

/** Whether another tab is writing a reply. Such a tab saves every second. */
export function runsElsewhere(chat) {
  const unfinished = chat.turns.some(({replies}) => replies.some(({finish}) => !finish));
  return !chat.run && unfinished && Date.now() - chat.saved < 5 * SAVE_MS;
}

// The rate counts chunks until the token count arrives, and for tool calls, whose first tokens are not streamed.
export const hasExactRate = ({tokens, calls}) => Boolean(tokens) && !calls.length;

export const isBusy = (chat) => Boolean(chat.run) || runsElsewhere(chat);

/** Adds a turn and gets its replies. If it is refused, takes it out again and calls `giveBack`. */
export async function ask(chat, {parent, question, call}, options, onChange, giveBack) {
  const {leaf} = chat;
  const turn = {parent, question, call, replies: [], chosen: 0};
  remember(chat);
  chat.leaf = chat.turns.push(turn) - 1;
  if (call && openCall(chat)) { // wait, since all the results are sent together
    store.save(chat);
  } else if (!await answer(chat, turn, options, onChange)) {
    chat.turns.pop();
    chat.leaf = leaf;
    giveBack?.();
    store.save(chat);
  }
  onChange();
}

/** Generates a new version of a turn's replies. It replaces the last turn's if they are empty. */
export async function regenerate(chat, index, options, onChange) {
  const turn = chat.turns[index];
  if (index !== chat.leaf || turn.replies.some(hasOutput)) return ask(chat, turn, options, onChange);
  Object.assign(turn, {replies: [], chosen: 0});
  await answer(chat, turn, options, onChange);
  onChange();
}

function endReplies(chat, finish) {
  for (const reply of chat.turns.flatMap(({replies}) => replies)) reply.finish ??= finish;
}

/** Marks the replies that have not ended, and saves. */
export function interrupt(chat, finish = "interrupted") {
  endReplies(chat, finish);
  store.save(chat);
}

// Returns false if the request was refused, or stopped before anything came.
async function answer(chat, turn, options, onChange) {
  const body = {messages: messages(chat), ...options, ...FIXED};
  endReplies(chat, "interrupted"); // a tab that crashed left them open
  turn.replies = Array.from({length: options.n}, newReply);
  turn.json = Boolean(options.response_format);
  delete turn.dropped;
  const run = {turn, controller: new AbortController(), start: performance.now(), accepted: false};
  Object.assign(chat, {run, error: "", updated: Date.now()});
  const tick = () => {
    store.save(chat);
    onChange();
  };
  const timer = setInterval(tick, SAVE_MS);
  tick();
  const {signal} = run.controller;
  try {
    const shown = served.names && modelOf(chat);
    if (await listModels(signal)) {
      retry();
      const model = shown || modelOf(chat);
      checkServed(model);
      chat.form.settings.model = model;
      await stream(run, {...body, model}, onChange);
    }
  } catch (error) {
    if (!signal.aborted && error.name !== "KeyError") chat.error = error.message;
    // The server reports a reply that broke its schema only once the others have ended.
    if (["response_format", "tools"].includes(error.param)) endReplies(chat, "invalid");
  }
  clearInterval(timer);
  chat.run = null;
  interrupt(chat, signal.aborted ? "stopped" : "interrupted");
  return signal.aborted ? turn.replies.some(hasOutput) : run.accepted;
}

async function stream(run, body, onChange) {
  const {turn} = run, clocks = turn.replies.map(() => ({start: performance.now(), pieces: 0}));
  const response = await call("v1/chat/completions", body, run.controller.signal);
  run.accepted = true;
  for (const reply of turn.replies) reply.model = body.model;
  onChange();
  for await (const chunk of chunks(response)) {
    for (const choice of chunk.choices) {
      take(choice, turn.replies[choice.index], clocks[choice.index]);
      if (choice.dropped_messages) turn.dropped = choice.dropped_messages;
    }
    onChange();
  }
}

function take({delta, finish_reason, usage}, reply, clock) {
  reply.text += delta.content ?? "";
  reply.reasoning += delta.reasoning_content ?? "";
  for (const {index, id, function: piece} of delta.tool_calls ?? []) {
    const call = reply.calls[index] ??= {id, name: "", arguments: ""};
    call.name += piece.name ?? "";
    call.arguments += piece.arguments ?? "";
  }
  reply.finish = finish_reason ?? null;

  const now = performance.now();
  if (delta.content || delta.reasoning_content || delta.tool_calls?.length) {
    clock.first ??= now;
    clock.pieces += 1;
    reply.firstToken = (clock.first - clock.start) / 1000;
  } else if (!usage) {
    return;
  }
  if (usage) {
    reply.tokens = usage.completion_tokens;
    reply.promptTokens = usage.prompt_tokens;
    reply.cachedTokens = usage.prompt_tokens_details.cached_tokens;
  }
  const later = (hasExactRate(reply) ? reply.tokens : clock.pieces) - 1;
  if (clock.pieces > 1 && now > clock.first) reply.rate = 1000 * later / (now - clock.first);
}
