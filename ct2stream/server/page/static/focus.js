// Keyboard focus: which field receives what is typed.

import {access} from "./api.js";
import {$} from "./dom.js";

const REPEAT_MS = 1000;
let enteredAt = -Infinity; // when Enter was last pressed outside the box; any other input resets it

export const touch = matchMedia("(pointer: coarse)");

/** Focuses the box, or the key's field while a key is needed: a key typed in the box would be stored as a draft. */
export const focusField = () => $(access.wanted ? "key" : "message").focus();

/** The same, but not on a phone, where focus raises the keyboard. */
export function offerField() {
  if (!touch.matches) focusField();
}

/** Whether this Enter in the box only repeats one that was meant for a control. */
export const isStray = (event) => event.repeat || Date.now() - enteredAt < REPEAT_MS;

addEventListener("keydown", ({key, target}) => {
  if (key !== "Enter") enteredAt = -Infinity;
  else if (target !== $("message")) enteredAt = Date.now();
});
for (const name of ["input", "pointerdown"]) addEventListener(name, () => enteredAt = -Infinity);

// A focused <select> would treat typing as a search of its options, so text moves the focus. Arrow keys do not.
for (const list of document.querySelectorAll("select")) {
  let byKey = false;
  list.addEventListener("pointerdown", () => byKey = false);
  list.onchange = () => { if (!byKey) offerField(); };
  list.onkeydown = ({key}) => {
    byKey = true;
    if (/^(\S|Dead|Process)$/u.test(key)) focusField();
  };
}
