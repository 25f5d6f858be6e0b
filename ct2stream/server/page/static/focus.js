// Where typing goes.

import {access} from "./api.js";
import {$} from "./dom.js";

const REPEAT_MS = 1000;
let enteredAt = -Infinity; // when Enter was pressed outside the box, unless more was done since

export const touch = matchMedia("(pointer: coarse)");

/** To the key while the server wants one, since a key in the box would be stored as a draft. */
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

// A list would take what is typed next as a search among its options. Arrow keys keep their place.
for (const list of document.querySelectorAll("select")) {
  let byKey = false;
  list.addEventListener("pointerdown", () => byKey = false);
  list.onchange = () => { if (!byKey) offerField(); };
  list.onkeydown = ({key}) => {
    byKey = true;
    if (/^(\S|Dead|Process)$/u.test(key)) focusField();
  };
}
