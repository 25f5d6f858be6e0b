// A conversation is a tree of turns, so that editing and regenerating lose nothing.
// It is stored as a list. Turns with one parent are versions of each other.
//
// A turn:
//   parent           the index of the turn before it, or null
//   question         the user's message, or a tool's result
//   call             for a result, its call's {id, name}; only the last of several has replies
//   replies, chosen  the replies, and the index of the one in use
//   json, dropped    whether a schema was in force; the messages left out of the prompt; optional
//   left             when it was last visible, as a count that only grows; optional
// A reply:
//   model   the name of the model that wrote it; optional
//   text, reasoning, calls  a call is {id, name, arguments}, with the arguments as JSON text
//   finish  the server's finish_reason, "stopped" by the user, "invalid" by its schema, "interrupted",
//           or null while it streams; null in a record saved over 5 s ago counts as interrupted
//   firstToken, rate, tokens, promptTokens, cachedTokens  seconds, tokens a second and three
//           counts, where known; a reply from the first format has a `figures` string instead

export const newReply = () => ({text: "", reasoning: "", calls: [], finish: null});

export const hasOutput = (reply) => Boolean(reply.text || reply.reasoning || reply.calls.length);

/** The indexes of the visible turns, first to last. */
export function path({turns, leaf}) {
  const indexes = [];
  for (let index = leaf; index !== null; index = turns[index].parent) indexes.unshift(index);
  return indexes;
}

const hasCall = (reply, {id}) => reply.calls.some((call) => call.id === id);

// A tool's result follows only the reply that asked for it.
function fits(turns, {parent, call}) {
  const reply = turns[parent]?.replies[turns[parent].chosen];
  return !call || !reply || hasCall(reply, call);
}

/** The indexes of the turns that follow `parent`: the versions of one turn. */
export const children = (turns, parent) =>
  [...turns.keys()].filter((i) => turns[i].parent === parent && fits(turns, turns[i]));

/** Marks the visible branch as the one to come back to. Call it before `leaf` changes. */
export function remember(chat) {
  const left = 1 + chat.turns.reduce((most, turn) => Math.max(most, turn.left ?? 0), 0);
  for (const index of path(chat)) chat.turns[index].left = left;
}

/** Shows a turn, and under it the branch that was last visible, or else the latest. */
export function showBranch(chat, index) {
  const {turns} = chat, byLeaving = (a, b) => (turns[a].left ?? 0) - (turns[b].left ?? 0);
  remember(chat);
  for (let next = index; next !== undefined; next = children(turns, next).sort(byLeaving).at(-1)) chat.leaf = next;
}

/** Puts another of a turn's replies in use, with the results of its own calls. */
export function pick(chat, index, choice) {
  const {turns} = chat, next = turns[path(chat).find((i) => turns[i].parent === index)];
  turns[index].chosen = choice;
  if (!next || !fits(turns, next)) showBranch(chat, index);
}

/** A stored record may show results under a reply that did not ask for them: use the one that did. */
export function pickCallers(chat) {
  for (const turn of path(chat).map((index) => chat.turns[index])) {
    if (fits(chat.turns, turn)) continue;
    const parent = chat.turns[turn.parent], caller = parent.replies.findIndex((reply) => hasCall(reply, turn.call));
    if (caller >= 0) parent.chosen = caller;
  }
}

/** The first tool call that still waits for its result at the end of the conversation. It is call `number` of `of`. */
export function openCall(chat) {
  const answered = new Set();
  for (const index of path(chat).reverse()) {
    const turn = chat.turns[index], reply = turn.replies[turn.chosen];
    if (reply) {
      const calls = reply.calls.map((call, at) => ({...call, number: at + 1, of: reply.calls.length}));
      return reply.finish === "tool_calls" && calls.find(({id}) => !answered.has(id));
    }
    answered.add(turn.call.id);
  }
}

/** The visible branch, as OpenAI's messages. */
export function messages(chat) {
  const {system} = chat.form.settings;
  const list = system.trim() ? [{role: "system", content: system}] : [];
  let assistant = null, calls = [];
  for (const turn of path(chat).map((index) => chat.turns[index])) {
    // Templates refuse a call with no result, and a result with no call: only pairs are sent.
    const call = calls.find(({id}) => id === turn.call?.id);
    if (call) {
      const {id, ...called} = call;
      (assistant.tool_calls ??= []).push({id, type: "function", function: called});
      list.push({role: "tool", tool_call_id: id, content: turn.question});
    } else {
      list.push({role: "user", content: turn.question});
    }
    const reply = turn.replies[turn.chosen];
    if (reply) {
      assistant = {role: "assistant", content: reply.text, reasoning_content: reply.reasoning || undefined};
      calls = reply.calls;
      list.push(assistant);
    }
  }
  return list;
}
