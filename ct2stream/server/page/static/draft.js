// What the input box holds: the next message, a tool's result, or the rewrite of an earlier message.

import {openCall, path} from "./turns.js";

export const typed = ({form}) => form.edit ?? form;

const place = (chat, call) => `${chat.leaf}/${call.id}`;

/** The call whose result the box asks for, if any. */
export function awaitedCall(chat) {
  const call = !chat.run && !chat.form.edit && openCall(chat);
  return call && chat.form.skipped !== place(chat, call) ? call : undefined;
}

export function skip(chat) {
  chat.form.skipped = place(chat, openCall(chat));
}

/** Ends an edit. The unsent text is kept until that message is edited again. */
export function putAside({form, turns}) {
  if (form.edit?.text.trim() && form.edit.text !== turns[form.edit.turn].question) form.rewrites[form.edit.turn] = form.edit.text;
  form.edit = null;
}

export function edit(chat, turn) {
  const {form, turns} = chat;
  putAside(chat);
  form.edit = {turn, text: form.rewrites[turn] ?? turns[turn].question};
  delete form.rewrites[turn];
}

/** Ends an edit whose message is no longer in the visible branch. */
export function leaveHiddenEdit(chat) {
  if (chat.form.edit && !path(chat).includes(chat.form.edit.turn)) putAside(chat);
}

/** Empties the box. Returns the turn that its text makes, and a way to put that text back. */
export function take(chat) {
  const {form, turns, leaf} = chat, {edit} = form, question = typed(chat).text, call = awaitedCall(chat);
  const where = edit ? turns[edit.turn] : {parent: leaf, call: call && {id: call.id, name: call.name}};
  if (edit) form.edit = null;
  else form.text = "";
  const giveBack = () => {
    if (edit && !form.edit) form.edit = edit;
    else form.text = [question, form.text].filter(Boolean).join("\n");
  };
  return [{...where, question}, giveBack];
}
