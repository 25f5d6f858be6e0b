// The settings dialog. Changes take effect as they are typed, and Cancel undoes them.

import {$, tell} from "./dom.js";
import {offerField} from "./focus.js";
import {DEFAULTS, options} from "./settings.js";

let before; // the settings when it opened

export function open() {
  if ($("dialog").open) return;
  before = Object.keys(DEFAULTS).map((name) => [name, $(name).value]);
  tell($("mistake"), "");
  $("dialog").showModal();
}

/** Returns the request's options. If one is invalid, shows the error and returns undefined. */
export function checkedOptions() {
  try {
    return options();
  } catch (error) {
    open();
    tell($("mistake"), error.message);
    error.field.focus();
  }
}

/** Calls `onChange` with the name and the value of each setting that changes. */
export function start(onChange) {
  for (const name of Object.keys(DEFAULTS)) $(name).oninput = () => onChange(name, $(name).value);
  $("settings").onsubmit = (event) => { if (!checkedOptions()) event.preventDefault(); };
  $("revert").onclick = () => {
    for (const [name, value] of before) {
      if ($(name).value !== value) onChange(name, value);
      $(name).value = value; // also clears an invalid number, whose value reads as ""
    }
    $("dialog").close();
  };
  $("dialog").onclose = offerField;
}
