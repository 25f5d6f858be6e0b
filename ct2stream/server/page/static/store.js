// The conversations, and their copies in local storage.
// Each has two records, so tabs do not overwrite each other's conversations, and typing writes little.
//
// Every key starts with `ct2stream:PATH`, where PATH is the page's, and every value is JSON. What a
// release has stored must open in every later one. A record that is damaged, or has another
// version, is reported and left as it is.
//
// :chat:ID   {version: 1, title, updated, saved, turns, leaf}
//   title      empty unless one was typed
//   updated    the time of the last request, in milliseconds since 1970
//   saved      the time of the last save, which is every second while a reply streams
//   turns      see turns.js; `leaf` is the index of the last visible one
// :form:ID   {text, edit, rewrites, skipped, settings, created}
//   text       the draft
//   edit       a message being edited, as {turn, text}, or null
//   rewrites   unsent edits, by the index of their turn; optional
//   skipped    the call that was skipped, as "LEAF/ID", or null; optional
// :settings  for a new conversation, as typed: the strings count, temperature, limit, system,
//            schema, tools and model

import {DEFAULTS} from "./settings.js";
import {newReply, pickCallers} from "./turns.js";

const BASE = `ct2stream:${location.pathname}`;
const VERSION = 1;

export const chats = new Map();
export const deleted = []; // the conversations deleted here or in another tab, the latest last
const seen = new Map(); // name -> the text that this tab last read or wrote
const unsaved = new Map(); // name -> the text that could not be stored
const unreadable = new Set(); // ids
let off = false;
let lastSettings = DEFAULTS;
let heir; // the record that replaces the first release's, once there is room for it

export const hasUnsaved = () => unsaved.size > 0;

export const isEmpty = (chat) => !chat.turns.length && !chat.title && !chat.form.text;

/** What is wrong with storage, if anything. */
export function trouble() {
  if (off) return "Storage is off in this browser, so conversations end with this tab. Download any that you want to keep.";
  if (hasUnsaved()) return "The browser’s storage is full, so the latest changes are not saved. Delete a conversation to make room, or download this one.";
  return unreadable.size ? "A saved conversation is damaged or comes from a newer version. It was left as it is." : "";
}

const peek = (name) => off ? null : localStorage.getItem(`${BASE}:${name}`);

function read(name) {
  const text = peek(name);
  seen.set(name, text);
  return JSON.parse(text);
}

function write(name, text) {
  unsaved.delete(name);
  try {
    if (text === null) localStorage.removeItem(`${BASE}:${name}`);
    else localStorage.setItem(`${BASE}:${name}`, text);
    seen.set(name, text);
    if (name === heir) localStorage.removeItem(BASE);
  } catch {
    if (text !== null) unsaved.set(name, text);
  }
}

const blank = () => ({version: VERSION, title: "", updated: 0, saved: 0, turns: [], leaf: null});

const blankDraft = () => ({text: "", edit: null, rewrites: {}, skipped: null});

const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

/** The conversation with this id, or else a new one, which is stored once it holds something. */
export function find(id) {
  if (chats.has(id)) return chats.get(id);
  if (!/^\w+$/.test(id ?? "") || unreadable.has(id)) id = newId();
  const form = {...blankDraft(), settings: {...lastSettings}, created: Date.now()};
  chats.set(id, {id, ...blank(), form});
  return chats.get(id);
}

export function record({title, updated, saved, turns, leaf}) {
  return {version: VERSION, title, updated, saved, turns, leaf};
}

function changedElsewhere(name) {
  const text = peek(name);
  return text !== null && text !== seen.get(name);
}

// A refused first message also removes the `chat` record, but unlike a deletion it leaves the `form` record.
const deletedElsewhere = ({id, turns}) =>
  turns.length && seen.get(`chat:${id}`) && peek(`chat:${id}`) === null && peek(`form:${id}`) === null;

/** Whether `chat` is deleted. If another tab deleted it, this tab offers Undo too, as its copy may be newer. */
function isGone(chat) {
  if (chats.get(chat.id) === chat && deletedElsewhere(chat)) remove(chat);
  return chats.get(chat.id) !== chat;
}

export function save(chat) {
  if (isGone(chat)) return;
  if (changedElsewhere(`chat:${chat.id}`)) {
    // Two tabs changed it at once. Keep both: this one goes on under a new id.
    const {id} = chat;
    unsaved.delete(`chat:${id}`);
    chats.delete(id);
    chat.id = newId();
    chats.set(chat.id, chat);
    load(id);
  }
  if (chat.run) chat.saved = Date.now(); // a sign of life, for other tabs
  write(`chat:${chat.id}`, chat.turns.length || chat.title ? JSON.stringify(record(chat)) : null);
  saveForm(chat);
}

export function saveForm(chat) {
  if (isGone(chat)) return;
  const name = `form:${chat.id}`, text = isEmpty(chat) ? null : JSON.stringify(chat.form);
  // Another tab may be typing, so what has not changed here is not written again.
  if (text !== seen.get(name) || unsaved.has(name)) write(name, text);
}

/** The settings that were changed last are also those of the next new conversation. */
export function saveSettings(chat) {
  lastSettings = {...chat.form.settings};
  write("settings", JSON.stringify(lastSettings));
  saveForm(chat);
}

export function remove(chat) {
  chats.delete(chat.id);
  deleted.push(chat);
  chat.run?.controller.abort();
  write(`form:${chat.id}`, null); // this must go first; see deletedElsewhere
  write(`chat:${chat.id}`, null);
  for (const [name, text] of [...unsaved]) write(name, text);
}

/** Restores the conversation that was deleted last. It gets a new id if another has taken its own. */
export function restore() {
  const chat = deleted.pop();
  load(chat.id);
  const other = chats.get(chat.id), content = ({title, turns, form}) => JSON.stringify([title, turns, form.text]);
  if (other && content(other) === content(chat)) return other; // another tab has undone it
  if (!other || !isEmpty(other)) chat.id = newId();
  chat.saved = 0; // no tab is writing it now
  chats.set(chat.id, chat);
  save(chat);
  return chat;
}

function isValid({version, title, turns, leaf}) {
  const before = (index, end) => index === null || (Number.isInteger(index) && index >= 0 && index < end);
  return version === VERSION && typeof title === "string" && before(leaf, turns.length) &&
    turns.every((turn, index) => before(turn.parent, index) && typeof turn.question === "string" &&
      (turn.replies[turn.chosen] || turn.call) &&
      turn.replies.every(({text, calls}) => typeof text === "string" && Array.isArray(calls)));
}

// Changes that this tab has not yet written are kept. `save` resolves the conflict later.
function load(id) {
  if (unreadable.has(id)) return;
  const chat = find(id);
  if (isGone(chat)) return;
  try {
    if (!chat.run && !unsaved.has(`chat:${id}`)) {
      const stored = read(`chat:${id}`) ?? blank();
      if (!isValid(stored)) throw new TypeError();
      Object.assign(chat, record(stored));
      pickCallers(chat);
    }
    if (!unsaved.has(`form:${id}`)) {
      const form = Object.assign(chat.form, blankDraft(), read(`form:${id}`));
      if (typeof form.text !== "string") throw new TypeError();
      form.settings = {...DEFAULTS, ...form.settings};
      form.rewrites = {...form.rewrites};
      // When storage is full, an edit may have been saved without the turn that it belongs to.
      if (form.edit && !chat.turns[form.edit.turn]) Object.assign(form, {text: `${form.edit.text}\n${form.text}`, edit: null});
    }
  } catch {
    chats.delete(id);
    unreadable.add(id);
  }
}

// The first release kept one conversation: [{question, replies: [{text, figures}], chosen}].
function migrate() {
  const text = localStorage.getItem(BASE);
  let turns;
  try {
    turns = JSON.parse(text ?? "[]").map(({question, replies, chosen}, index) => ({
      parent: index ? index - 1 : null,
      question,
      replies: replies.map((old) => ({...newReply(), ...old, finish: old.text ? "stop" : "interrupted"})),
      chosen,
    }));
    if (!turns.length) return null;
    if (!isValid({...blank(), turns})) throw new TypeError();
  } catch {
    unreadable.add(BASE);
    return null;
  }
  const chat = Object.assign(find(), {turns, leaf: turns.length - 1, updated: Date.now()});
  localStorage.removeItem(BASE); // there may be no room for both
  save(chat);
  if (unsaved.has(`chat:${chat.id}`)) {
    write(`form:${chat.id}`, null);
    localStorage.setItem(BASE, text);
    heir = `chat:${chat.id}`;
  }
  return chat;
}

const idIn = (key) => key.startsWith(BASE) && key.slice(BASE.length).match(/^:(?:chat|form):(\w+)$/)?.[1];

/** Reads storage, and follows other tabs. Returns the first release's conversation, if it was there. */
export function start(onChange) {
  let keys;
  try {
    keys = Object.keys(localStorage);
  } catch {
    off = true;
    return null;
  }
  const readSettings = () => {
    try {
      lastSettings = {...DEFAULTS, ...read("settings")};
    } catch { /* the defaults will do */ }
  };
  readSettings();
  new Set(keys.map(idIn).filter(Boolean)).forEach(load);
  addEventListener("storage", ({key, storageArea}) => {
    if (storageArea !== localStorage) return;
    readSettings();
    for (const id of key === null ? [...chats.keys()] : [idIn(key)]) {
      if (id) load(id);
    }
    onChange();
  });
  return migrate();
}
