// The titles of conversations, and hints that tell similar titles apart.

import {path} from "./turns.js";

const ALIKE = 16; // titles are alike if this many characters match, since the list shows few more

const shortened = (text) => [...text.trim().slice(0, 200).replace(/\s+/g, " ")].slice(0, 80).join("");

export const age = (chat) => chat.updated || chat.form.created;

export const title = (chat) =>
  shortened(chat.title.trim() || chat.turns[path(chat)[0]]?.question || chat.form.text) || "New chat";

function words(chat) {
  const said = path(chat).map((index) => chat.turns[index])
    .flatMap(({question, replies, chosen}) => [question, replies[chosen]?.text ?? ""]);
  return [chat.title, ...said.length ? said : [chat.form.text]].join(" ").trim();
}

// Where `text` first differs from `other`, moved back to the start of the word if that is near.
function parting(text, other = "") {
  let at = 0;
  while (at < text.length && text[at] === other[at]) at += 1;
  if (at === text.length) return at;
  if (text.codePointAt(at - 1) > 0xffff) at -= 1;
  return at - (text.slice(Math.max(at - 12, 0), at).match(/\s(\S*)$/)?.[1].length ?? 0);
}

function tellApart(group) {
  // After sorting, each text's closest match is one of its neighbours.
  const sorted = group.map((chat) => ({chat, text: words(chat)})).sort((a, b) => a.text < b.text ? -1 : 1);
  return sorted.map(({chat, text}, index) => {
    const rest = shortened(text.slice(Math.max(...[-1, 1].map((step) => parting(text, sorted[index + step]?.text)))));
    return [chat.id, rest ? `…${rest}` : new Date(age(chat)).toLocaleString()];
  });
}

let known = {};

/** By id, for each conversation whose name starts like another's: its first words that differ, or its time. */
export function hints(chats) {
  const groups = new Map();
  for (const chat of chats) {
    const start = title(chat).slice(0, ALIKE);
    groups.set(start, [...groups.get(start) ?? [], chat]);
  }
  const alike = [...groups.values()].filter((group) => group.length > 1);
  // The result is cached, because the list is redrawn for every token and these texts may be long.
  const state = JSON.stringify(alike.flat().map(({id, title, saved, leaf, run, turns, form}) =>
    [id, title, saved, leaf, !run, turns.length || form.text]));
  if (state !== known.state) known = {state, hints: new Map(alike.flatMap(tellApart))};
  return known.hints;
}
