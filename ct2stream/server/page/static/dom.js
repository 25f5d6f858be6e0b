// Drawing. A node is a string or [tag, attributes, ...children]; a falsy node is an empty placeholder.
// Text from the user or the model only ever becomes a text node.

export const $ = (id) => document.getElementById(id);

const drawn = new WeakMap(); // element -> the node that it shows

/** Makes `parent` show `nodes`, changing as little as it can, and keeping the selection. */
export function draw(parent, nodes) {
  const selected = selectedIn(parent);
  patchChildren(parent, nodes);
  if (selected && selectedIn(parent)?.text !== selected.text) select(parent, selected);
}

/** Shows `text` in `element`, or hides it. Screen readers repeat an alert on every write, so unchanged text is left alone. */
export function tell(element, text) {
  if (element.textContent !== text) element.textContent = text;
  element.hidden = !text;
}

function patchChildren(parent, nodes) {
  const old = [...parent.childNodes];
  nodes.forEach((node, index) => {
    const made = Array.isArray(node) ? patchElement(old[index], node) : patchText(old[index], node || "");
    if (!old[index]) parent.append(made);
    else if (made !== old[index]) old[index].replaceWith(made);
  });
  for (const extra of old.slice(nodes.length)) extra.remove();
}

function patchText(old, text) {
  if (!(old instanceof Text)) return new Text(text);
  if (text === old.data) return old;
  // Setting `data` would collapse a selection that is still being dragged.
  if (text.startsWith(old.data)) old.appendData(text.slice(old.length));
  else old.data = text;
  return old;
}

function patchElement(old, node) {
  const before = drawn.get(old);
  if (before === node) return old;
  const [tag, attributes, ...children] = node;
  const reuse = before?.[0] === tag && before[1].key === attributes.key;
  const element = reuse ? old : document.createElement(tag);
  const had = reuse ? before[1] : {};
  for (const name of Object.keys({...had, ...attributes})) {
    const value = attributes[name] ?? false;
    if (name === "key" || value === (had[name] ?? false)) continue;
    if (value === false) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
  drawn.set(element, node);
  patchChildren(element, children);
  return element;
}

/** The selected text and where it starts, if the selection lies in `root`. */
export function selectedIn(root) {
  const selection = getSelection();
  const range = selection.rangeCount ? selection.getRangeAt(0) : null;
  if (!range || range.collapsed || !root.contains(range.commonAncestorContainer)) return null;
  const lead = new Range();
  lead.setStart(root, 0);
  lead.setEnd(range.startContainer, range.startOffset);
  return {text: range.toString(), start: lead.toString().length};
}

// When streamed markup closes, the selected nodes are rebuilt. Select the same text again, near its old place.
function select(root, {text, start}) {
  const all = root.textContent;
  const places = [all.lastIndexOf(text, start), all.indexOf(text, start)];
  const [at] = places
    .filter((place) => place >= 0 && Math.abs(place - start) < 200)
    .sort((a, b) => Math.abs(a - start) - Math.abs(b - start));
  if (text && at !== undefined) {
    getSelection().setBaseAndExtent(...point(root, at, 1), ...point(root, at + text.length, 0));
  }
}

// The text node and offset at `offset`, with at least `after` characters left in that node.
function point(root, offset, after) {
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  let node = walker.nextNode();
  for (; offset + after > node.length; node = walker.nextNode()) offset -= node.length;
  return [node, offset];
}

export async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Plain HTTP to another machine has no clipboard API.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  addEventListener("copy", fill, {once: true});
  document.execCommand("copy");
}

export function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], {type: "application/json"}));
  Object.assign(document.createElement("a"), {href, download: name}).click();
  URL.revokeObjectURL(href);
}
