// The log's scroll position. It follows new text until the reader scrolls away from the end.

import {$, selectedIn} from "./dom.js";

const NEAR = 24; // pixels
const log = $("log");
let following = true;
let top = 0; // the last known scroll position

const gap = () => log.scrollHeight - log.scrollTop - log.clientHeight;

// Any scroll up stops the following, unless it happened only because the log got shorter.
function notice() {
  if (log.scrollTop < top && gap() > 1) following = false;
  else if (log.scrollTop > top && gap() < NEAR) following = true;
  top = log.scrollTop;
}

function follow() {
  if (selectedIn(log)) following &&= gap() < NEAR;
  else if (following) log.scrollTop = log.scrollHeight;
  top = log.scrollTop;
}

/** Runs `change`, which may alter what the log holds, or its size. */
export function keepPlace(change) {
  notice();
  change();
  follow();
}

export function toEnd() {
  log.style.removeProperty("--floor");
  log.scrollTop = log.scrollHeight;
  top = log.scrollTop;
  following = true;
}

/** Runs `change`, and scrolls so that the element that `find` returns stays at the same place on screen. */
export function hold(find, change) {
  const place = () => find().getBoundingClientRect().top, before = place();
  following = false;
  change();
  const wanted = log.scrollTop + place() - before;
  log.style.setProperty("--floor", `${wanted + log.clientHeight}px`); // the new branch may be too short to scroll this far
  log.scrollTop = wanted;
  top = log.scrollTop;
}

log.addEventListener("scroll", notice);
// A smooth scroll starts a frame late, and following would cancel it.
log.addEventListener("wheel", ({deltaX, deltaY}) => {
  if (-deltaY > Math.abs(deltaX) && log.scrollTop > 0) following = false;
}, {passive: true});
log.addEventListener("toggle", () => { following &&= gap() < NEAR; }, {capture: true});
new ResizeObserver(follow).observe(log);
