// Joins the parts: which conversation is open, drawing it, and what each control does.

import {access, setKey} from "./api.js";
import * as dialog from "./dialog.js";
import {$, copy, download, draw, tell} from "./dom.js";
import * as draft from "./draft.js";
import {focusField, isStray, offerField, touch} from "./focus.js";
import {retry} from "./markdown.js";
import {listModels, served, showModel} from "./models.js";
import {title} from "./names.js";
import {ask, interrupt, isBusy, regenerate, runsElsewhere} from "./run.js";
import * as scroll from "./scroll.js";
import * as settings from "./settings.js";
import * as store from "./store.js";
import {path, pick, showBranch} from "./turns.js";
import * as views from "./views.js";

const box = $("message");
let chat, openId; // the conversation that is open
let oldTitle; // its name before a renaming
let frame = 0, timer = 0;

// The box is updated at once, so that a key press cannot land in stale text. The rest waits for the next frame.
function changed() {
  if (store.chats.get(chat.id) !== chat) return open(store.find(), "replaceState"); // deleted
  if (chat.id !== openId) history.replaceState(null, "", `#${openId = chat.id}`); // see store.save
  draft.leaveHiddenEdit(chat);
  if (box.value !== draft.typed(chat).text) {
    box.value = draft.typed(chat).text;
    fitBox();
  }
  frame ||= requestAnimationFrame(redraw);
}

function redraw() {
  cancelAnimationFrame(frame);
  frame = 0;
  const busy = isBusy(chat), awaited = draft.awaitedCall(chat);
  const listed = [...store.chats.values()].filter((one) => !store.isEmpty(one));
  draw($("chats"), views.list(listed, chat));
  draw($("undo"), views.undo(store.deleted));
  scroll.keepPlace(() => {
    draw($("mode"), views.mode(chat, awaited));
    draw($("log"), views.log(chat, changed));
    tell($("storage"), store.trouble());
    tell($("error"), access.problem || chat.error || served.problem);
    showKeyRow();
  });
  showModel(chat);
  tell($("in-force"), settings.inForce(chat.form.settings).join(" · "));
  $("stop").hidden = !chat.run;
  $("send").disabled = busy;
  $("title").disabled = runsElsewhere(chat);
  $("download").disabled = !chat.turns.length;
  box.placeholder = awaited ? "Result" : "Message";
  $("log").ariaBusy = String(busy);
  const name = chat.turns.length || chat.title ? title(chat) : "";
  $("title").placeholder = name || "New chat";
  document.title = name ? `${name} – ct2stream` : "ct2stream";
  // A tab that crashes sends no event, so poll while another tab is writing a reply.
  clearTimeout(timer);
  if (listed.some(runsElsewhere)) timer = setTimeout(changed, 1000);
}

function showKeyRow() {
  const row = $("key-row");
  if (row.hidden !== access.wanted) return;
  const moves = access.wanted || row.contains(document.activeElement);
  row.hidden = !access.wanted;
  if (moves) focusField();
  if (row.hidden && !served.names) connect(); // the key was not submitted, but another request succeeded with it
}

function fitBox() {
  // The form must not shrink while the box is measured, or the log would grow and lose its scroll position.
  scroll.keepPlace(() => {
    box.style.marginBottom = `${box.offsetHeight}px`;
    box.style.height = "auto";
    box.style.height = `${box.scrollHeight}px`;
    box.style.marginBottom = "";
  });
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
  oldTitle = chat.title;
  showFields();
  redraw();
  scroll.toEnd();
}

function send() {
  const options = !isBusy(chat) && draft.typed(chat).text.trim() && dialog.checkedOptions();
  if (!options) return;
  const [turn, giveBack] = draft.take(chat);
  ask(chat, turn, options, changed, giveBack);
  redraw();
  scroll.toEnd();
}

function rename(name) {
  chat.title = name;
  store.save(chat);
  changed();
}

async function copied(button, text) {
  await copy(text);
  button.toggleAttribute("data-done", true);
  setTimeout(() => button.removeAttribute("data-done"), 1500);
}

const actions = {
  start: () => open(store.isEmpty(chat) ? chat : store.find()),
  open: ({listed}) => open(listed),
  remove: ({listed}) => store.remove(listed),
  undo: () => open(store.restore()),
  download() {
    const saved = {...store.record(chat), settings: chat.form.settings};
    download(`${title(chat)}.json`, JSON.stringify(saved, null, 2));
  },
  settings: dialog.open,
  stop: () => chat.run?.controller.abort(),
  skip() {
    draft.skip(chat);
    store.saveForm(chat);
  },
  edit({index}) {
    draft.edit(chat, index);
    store.saveForm(chat);
    box.focus();
  },
  cancel() {
    draft.putAside(chat);
    store.saveForm(chat);
  },
  regenerate({index}) {
    const options = !isBusy(chat) && dialog.checkedOptions();
    if (!options) return;
    regenerate(chat, index, options, changed);
    redraw();
    scroll.toEnd();
  },
  version({button, index}) {
    const depth = path(chat).indexOf(index);
    scroll.hold(() => $("log").children[depth]?.querySelector(".versions") ?? $("log"), () => {
      showBranch(chat, Number(button.dataset.target));
      store.save(chat);
      changed();
      redraw();
    });
  },
  pick({index, choice}) {
    pick(chat, index, choice);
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
  if (button.ariaDisabled) return;
  // After the first half of a double click, something else may lie under the pointer.
  if (event.detail < 2 || action === "version") {
    const around = (name) => button.closest(`[data-${name}]`)?.dataset[name];
    const index = Number(around("turn")), choice = Number(around("choice"));
    actions[action]({button, index, choice, turn: chat.turns[index], listed: store.chats.get(around("chat"))});
    changed();
    redraw();
  }
  // A keyboard user keeps their place, if it is still there.
  const keepsPlace = !event.detail && button.checkVisibility() && !button.disabled && !["start", "open", "stop", "remove"].includes(action);
  if (!keepsPlace && action !== "edit") offerField();
});

$("side").onclick = (event) => { if (event.clientX > $("side").offsetWidth) $("side").hidePopover(); };
$("form").onmousedown = (event) => {
  if (event.target.closest("textarea, label, code")) return;
  event.preventDefault();
  offerField();
};
$("send").onclick = (event) => { if (event.detail > 1) event.preventDefault(); };
$("form").onsubmit = (event) => {
  event.preventDefault();
  send();
  offerField();
};
box.oninput = () => {
  draft.typed(chat).text = box.value;
  store.saveForm(chat);
  fitBox();
  changed();
};
box.onkeydown = (event) => {
  // A phone has no Shift+Enter. In Safari, the Enter that ends an IME composition is known only by its code, 229.
  if (event.key !== "Enter" || event.shiftKey || touch.matches || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  if (isStray(event)) return;
  send();
  focusField();
};
addEventListener("keydown", (event) => {
  const closes = $("dialog").open || $("side").matches(":popover-open") || event.isComposing;
  if (event.key !== "Escape" || event.repeat || closes) return;
  if (event.target === $("title")) rename($("title").value = oldTitle);
  else if (chat.run) actions.stop();
  else if (chat.form.edit) actions.cancel();
  else return;
  changed();
  focusField();
});

dialog.start((name, value) => {
  chat.form.settings[name] = value;
  store.saveSettings(chat);
  changed();
});
$("title").onfocus = () => oldTitle = chat.title;
$("title").oninput = () => rename($("title").value);
$("title").onkeyup = (event) => { if (event.key === "Enter") focusField(); };

async function connect() {
  if (await listModels()) retry();
  redraw();
}
$("key").oninput = () => setKey($("key").value);
$("key-row").onsubmit = async (event) => {
  event.preventDefault();
  await connect();
  focusField();
};

addEventListener("hashchange", () => open(store.find(location.hash.slice(1)), "replaceState"));
addEventListener("resize", fitBox);
addEventListener("beforeunload", (event) => { if (store.hasUnsaved()) event.preventDefault(); });
addEventListener("pagehide", () => [...store.chats.values()].filter(({run}) => run).forEach((one) => interrupt(one)));

const migrated = store.start(showFields);
open(migrated ?? store.find(location.hash.slice(1)), "replaceState");
connect();
