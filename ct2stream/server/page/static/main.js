// Joins the parts: which conversation is open, drawing it, and what each control does.

import {access, call, setKey} from "./api.js";
import {$, copy, download, draw, selectedIn, tell} from "./dom.js";
import {retry} from "./markdown.js";
import {ask, interrupt, isBusy, regenerate, runsElsewhere} from "./run.js";
import * as settings from "./settings.js";
import * as store from "./store.js";
import {lastUnder, openCall} from "./turns.js";
import * as views from "./views.js";

const box = $("message");
const touch = matchMedia("(pointer: coarse)");
const deleted = [];
let chat, openId; // the conversation that is open
let serverError = "";
let frame = 0, timer = 0;

const typed = () => chat.form.edit ?? chat.form;
const awaitedCall = () => (!chat.run && chat.skipped !== chat.leaf && openCall(chat)) || undefined;

// The box is brought up to date at once, lest a key press land in stale text. The rest can wait.
function changed() {
  if (chat.id !== openId) history.replaceState(null, "", `#${openId = chat.id}`); // see store.save
  if (box.value !== typed().text) {
    box.value = typed().text;
    fitBox();
  }
  frame ||= requestAnimationFrame(() => redraw());
}

function redraw(toEnd = false) {
  cancelAnimationFrame(frame);
  frame = 0;
  const log = $("log"), busy = isBusy(chat);
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 24 && !selectedIn(log);
  const listed = [...store.chats.values()].filter((one) => !store.isEmpty(one));
  draw($("chats"), views.list(listed, chat));
  draw($("undo"), views.undo(deleted));
  draw($("mode"), views.mode(chat, awaitedCall()));
  draw(log, views.log(chat, changed));
  tell($("storage"), store.trouble());
  tell($("error"), access.problem || chat.error || serverError);
  tell($("in-force"), settings.inForce(chat.form.settings).join(" · "));
  $("key-row").hidden = !access.problem;
  $("stop").hidden = !chat.run;
  $("send").disabled = busy;
  $("title").disabled = runsElsewhere(chat);
  $("download").disabled = !chat.turns.length;
  box.placeholder = awaitedCall() ? "Result" : "Message";
  log.ariaBusy = String(busy);
  const title = chat.turns.length || chat.title ? views.title(chat) : "";
  $("title").placeholder = title || "New chat";
  document.title = title ? `${title} – ct2stream` : "ct2stream";
  if (atEnd || toEnd) log.scrollTop = log.scrollHeight;
  // A tab that dies says nothing, so look again.
  clearTimeout(timer);
  if (listed.some(runsElsewhere)) timer = setTimeout(changed, 1000);
}

function fitBox() {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

function showFields() {
  settings.show(chat.form.settings);
  $("title").value = chat.title;
  changed();
}

// The address names the open conversation, so each tab comes back to its own.
function open(next, method = "pushState") {
  chat = next;
  openId = chat.id;
  if (location.hash !== `#${chat.id}`) history[method](null, "", `#${chat.id}`);
  if ($("side").matches(":popover-open")) $("side").hidePopover();
  showFields();
  redraw(true);
}

/** The request's options; or else nothing, and the dialog shows the mistake. */
function checkedOptions() {
  tell($("mistake"), "");
  try {
    return settings.options();
  } catch (error) {
    $("dialog").showModal();
    tell($("mistake"), error.message);
    error.field.focus();
  }
}

function send() {
  const {form, turns, leaf} = chat, {edit} = form, question = typed().text;
  const options = !isBusy(chat) && question.trim() && checkedOptions();
  if (!options) return;
  const answered = awaitedCall();
  const place = edit ? turns[edit.turn] : {parent: leaf, call: answered && {id: answered.id, name: answered.name}};
  if (edit) form.edit = null;
  else form.text = "";
  serverError = "";
  ask(chat, {...place, question}, options, changed, () => {
    if (edit && !form.edit) form.edit = edit;
    else form.text = [question, form.text].filter(Boolean).join("\n");
  });
  redraw(true);
}

async function copied(button, text) {
  await copy(text);
  button.toggleAttribute("data-done", true);
  setTimeout(() => button.removeAttribute("data-done"), 1500);
}

const actions = {
  start: () => open(store.isEmpty(chat) ? chat : store.find()),
  open: ({listed}) => open(listed),
  remove({listed}) {
    listed.run?.controller.abort();
    store.remove(listed);
    deleted.push(listed);
    if (listed === chat) open(store.find(), "replaceState");
  },
  undo() {
    store.restore(deleted.at(-1));
    open(deleted.pop());
  },
  download() {
    const saved = {...store.record(chat), settings: chat.form.settings};
    download(`${views.title(chat)}.json`, JSON.stringify(saved, null, 2));
  },
  settings: () => $("dialog").showModal(),
  stop: () => chat.run?.controller.abort(),
  skip: () => chat.skipped = chat.leaf,
  edit({index, turn}) {
    if (chat.form.edit?.turn !== index) chat.form.edit = {turn: index, text: turn.question};
    store.saveForm(chat);
    box.focus();
  },
  cancel() {
    chat.form.edit = null;
    store.saveForm(chat);
  },
  regenerate({index}) {
    const options = !isBusy(chat) && checkedOptions();
    if (options) regenerate(chat, index, options, changed);
  },
  version({button}) {
    chat.leaf = lastUnder(chat.turns, Number(button.dataset.target));
    store.save(chat);
  },
  pick({turn, choice}) {
    turn.chosen = choice;
    store.save(chat);
  },
  copyQuestion: ({button, turn}) => copied(button, turn.question),
  copyReply: ({button, turn, choice}) => copied(button, turn.replies[choice].text),
  copyCode: ({button}) => copied(button, button.closest(".code").querySelector("code").textContent),
};

addEventListener("click", (event) => {
  const button = event.target.closest("[data-action]"), action = button?.dataset.action;
  if (!button || (action === "open" && (event.ctrlKey || event.metaKey || event.shiftKey))) return;
  event.preventDefault();
  // After the first half of a double click, something else may lie under the pointer.
  if (event.detail < 2 || action === "version") {
    const around = (name) => button.closest(`[data-${name}]`)?.dataset[name];
    const index = Number(around("turn")), choice = Number(around("choice"));
    actions[action]({button, index, choice, turn: chat.turns[index], listed: store.chats.get(around("chat"))});
    changed();
    redraw();
  }
  // A keyboard user keeps their place, if it is still there. On a phone, focus raises the keyboard.
  const keepsPlace = !event.detail && button.checkVisibility() && !button.disabled && !["start", "open", "stop"].includes(action);
  if (!keepsPlace && !touch.matches) box.focus();
});

$("side").onclick = (event) => { if (event.clientX > $("side").offsetWidth) $("side").hidePopover(); };
$("form").onmousedown = (event) => {
  if (event.target.closest("textarea, label, code")) return;
  event.preventDefault();
  if (!touch.matches) box.focus();
};
$("send").onclick = (event) => { if (event.detail > 1) event.preventDefault(); };
$("form").onsubmit = (event) => {
  event.preventDefault();
  send();
  if (!touch.matches) box.focus();
};
box.oninput = () => {
  typed().text = box.value;
  store.saveForm(chat);
  fitBox();
  changed();
};
box.onkeydown = (event) => {
  // A phone has no Shift+Enter. Safari ends a composition before its Enter, which has code 229.
  if (event.key !== "Enter" || event.shiftKey || touch.matches || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  send();
};
addEventListener("keydown", (event) => {
  const closes = $("dialog").open || $("side").matches(":popover-open") || event.isComposing;
  if (event.key === "Escape" && !closes && chat.run) {
    actions.stop();
    box.focus();
  }
});

for (const name of Object.keys(settings.DEFAULTS)) {
  $(name).oninput = () => {
    chat.form.settings[name] = $(name).value;
    store.saveSettings(chat);
    changed();
  };
}
$("settings").onsubmit = (event) => { if (!checkedOptions()) event.preventDefault(); };
$("dialog").onclose = () => { if (!touch.matches) box.focus(); };
$("title").oninput = () => {
  chat.title = $("title").value;
  store.save(chat);
  changed();
};
$("title").onkeyup = (event) => { if (event.key === "Enter") box.focus(); };

async function nameModel() {
  try {
    $("model").textContent = (await (await call("v1/models")).json()).data[0].id;
    serverError = "";
    retry();
  } catch (error) {
    if (error.name !== "KeyError") serverError = error.message;
  }
  redraw();
}
$("key").oninput = () => setKey($("key").value);
$("key-row").onsubmit = async (event) => {
  event.preventDefault();
  await nameModel();
  (access.problem ? $("key") : box).focus();
};

addEventListener("hashchange", () => open(store.find(location.hash.slice(1)), "replaceState"));
addEventListener("resize", fitBox);
addEventListener("beforeunload", (event) => { if (store.hasUnsaved()) event.preventDefault(); });
addEventListener("pagehide", () => [...store.chats.values()].filter(({run}) => run).forEach((one) => interrupt(one)));

const migrated = store.start(() => {
  if (store.chats.get(chat.id) === chat) showFields();
  else open(store.find(), "replaceState");
});
open(migrated ?? store.find(location.hash.slice(1)), "replaceState");
nameModel();
