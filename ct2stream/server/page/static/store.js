// The conversations, and their copies in local storage. docs/page.md gives the format.
// Each has two records of its own, so tabs do not write over each other, and typing writes little.

import {DEFAULTS} from "./settings.js";
import {newReply} from "./turns.js";

const BASE = `ct2stream:${location.pathname}`;
const VERSION = 1;

export const chats = new Map();
const seen = new Map(); // name -> the text that this tab last read or wrote
const unsaved = new Map(); // name -> the text that storage would not take
const unreadable = new Set(); // ids
let off = false;
let lastSettings = DEFAULTS;

export const hasUnsaved = () => unsaved.size > 0;

export const isEmpty = (chat) => !chat.turns.length && !chat.form.text;

/** What is wrong with storage, if anything. */
export function trouble() {
  if (off) return "Storage is off in this browser, so conversations end with this tab. Download any that you want to keep.";
  if (hasUnsaved()) return "The browser’s storage is full, so the latest changes are not saved. Delete a conversation to make room, or download this one.";
  return unreadable.size ? "A saved conversation is damaged or comes from a newer version. It was left as it is." : "";
}

function read(name) {
  const text = off ? null : localStorage.getItem(`${BASE}:${name}`);
  seen.set(name, text);
  return JSON.parse(text);
}

function write(name, text) {
  unsaved.delete(name);
  try {
    if (text === null) localStorage.removeItem(`${BASE}:${name}`);
    else localStorage.setItem(`${BASE}:${name}`, text);
    seen.set(name, text);
  } catch {
    if (text !== null) unsaved.set(name, text);
  }
}

const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

/** The conversation with this id, or else a new one, which is stored once it holds something. */
export function find(id) {
  if (chats.has(id)) return chats.get(id);
  if (!/^\w+$/.test(id ?? "") || unreadable.has(id)) id = newId();
  const form = {text: "", edit: null, settings: {...lastSettings}, created: Date.now()};
  chats.set(id, {id, title: "", updated: 0, saved: 0, turns: [], leaf: null, form});
  return chats.get(id);
}

export function record({title, updated, saved, turns, leaf}) {
  return {version: VERSION, title, updated, saved, turns, leaf};
}

function changedElsewhere(name) {
  const text = off ? null : localStorage.getItem(`${BASE}:${name}`);
  return text !== null && text !== seen.get(name);
}

export function save(chat) {
  if (chats.get(chat.id) !== chat) return; // deleted
  if (changedElsewhere(`chat:${chat.id}`)) {
    // Two tabs changed it at once. Keep both: this one goes on under a new id.
    const {id} = chat;
    unsaved.delete(`chat:${id}`);
    chats.delete(id);
    chat.id = newId();
    chats.set(chat.id, chat);
    load(id);
  }
  chat.saved = Date.now();
  write(`chat:${chat.id}`, chat.turns.length || chat.title ? JSON.stringify(record(chat)) : null);
  saveForm(chat);
}

export function saveForm(chat) {
  if (chats.get(chat.id) !== chat) return;
  write(`form:${chat.id}`, isEmpty(chat) && !chat.title ? null : JSON.stringify(chat.form));
}

/** The settings that were changed last are also those of the next new conversation. */
export function saveSettings(chat) {
  lastSettings = {...chat.form.settings};
  write("settings", JSON.stringify(lastSettings));
  saveForm(chat);
}

export function remove(chat) {
  chats.delete(chat.id);
  write(`chat:${chat.id}`, null);
  write(`form:${chat.id}`, null);
  for (const [name, text] of [...unsaved]) write(name, text);
}

export function restore(chat) {
  chats.set(chat.id, chat);
  save(chat);
}

function isSound({version, title, turns, leaf}) {
  const before = (index, end) => index === null || (Number.isInteger(index) && index >= 0 && index < end);
  return version === VERSION && typeof title === "string" && before(leaf, turns.length) &&
    turns.every((turn, index) => before(turn.parent, index) && typeof turn.question === "string" &&
      (turn.replies[turn.chosen] || turn.call) &&
      turn.replies.every(({text, calls}) => typeof text === "string" && Array.isArray(calls)));
}

function load(id) {
  try {
    const stored = read(`chat:${id}`), form = read(`form:${id}`);
    if ((stored && !isSound(stored)) || (form && typeof form.text !== "string")) throw new TypeError();
    const chat = find(id);
    Object.assign(chat, record(stored ?? {title: "", updated: 0, saved: 0, turns: [], leaf: null}));
    Object.assign(chat.form, {text: "", edit: null}, form);
    chat.form.settings = {...DEFAULTS, ...chat.form.settings};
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
    if (!isSound({version: VERSION, title: "", turns, leaf: null})) throw new TypeError();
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
      // What this tab has yet to write is not given up: `save` settles the conflict.
      if (id && !chats.get(id)?.run && !unsaved.has(`chat:${id}`)) load(id);
    }
    onChange();
  });
  return migrate();
}
