// The models that can chat, and which of them a conversation is with.

import {call} from "./api.js";
import {$, draw} from "./dom.js";
import {hasOutput} from "./turns.js";

/** `names` is null until the server has given them. `problem` is why it did not, when last asked. */
export const served = {names: null, problem: ""};

/** Asks the server, which may have been restarted with other models. Returns whether it answered. */
export async function listModels(signal) {
  try {
    const {data} = await (await call("v1/models", undefined, signal)).json();
    Object.assign(served, {names: data.filter((card) => card.can_chat).map(({id}) => id), problem: ""});
    return true;
  } catch (error) {
    if (!signal?.aborted) served.problem = error.name === "KeyError" ? "" : error.message;
    return false;
  }
}

/** Once a conversation has a reply, only its user changes its model. */
export function modelOf({form: {settings: {model}}, turns}) {
  const begun = turns.some(({replies}) => replies.some(hasOutput));
  return !served.names || served.names.includes(model) || (model && begun) ? model : served.names[0] ?? "";
}

/** Throws unless `model` is served. A server with one model would accept any name. */
export function checkServed(model) {
  if (!served.names.length) throw new Error("No model here can chat. Serve one that has a chat template.");
  if (!served.names.includes(model)) throw new Error(`The server no longer has ${model}. Check the model at the top, then try again.`);
}

/** Shows the model's name, or the picker if there are several models. */
export function showModel(chat) {
  const model = modelOf(chat), names = served.names ?? [];
  const options = names.map((name) => ["option", {value: name}, name]);
  if (names.length && !names.includes(model)) options.push(["option", {value: model, disabled: true}, `${model} (not served)`]);
  const several = options.length > 1;
  draw($("model-name"), [several ? "" : served.names?.length === 0 ? "No model here can chat" : model]);
  draw($("model"), options);
  $("model").hidden = !several;
  if ($("model").value !== model) $("model").value = model;
}
