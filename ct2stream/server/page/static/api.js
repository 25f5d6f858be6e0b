// Talking to the server. Addresses are relative, as the app may be mounted under a path.

const KEY = `ct2stream:${location.pathname}:key`;

const NEEDED = "This server needs its API key. Enter it below.";

/** `wanted` is true until the server accepts a key. `problem` is set if its last response was a 401. */
export const access = {key: "", wanted: false, problem: ""};

try {
  access.key = sessionStorage.getItem(KEY) ?? "";
} catch { /* storage is off, and the page already says so */ }

export function setKey(key) {
  access.key = key.trim();
  access.problem &&= NEEDED;
  try {
    sessionStorage.setItem(KEY, access.key);
  } catch { /* the key then lasts until a reload */ }
}

export async function call(path, body, signal) {
  const {key} = access;
  const headers = {"Content-Type": "application/json"};
  // A header holds bytes, and the server reads them as UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const options = body ? {method: "POST", body: JSON.stringify(body)} : {};
  const response = await fetch(path, {...options, headers, signal}).catch(() => null);
  const problem = response?.status !== 401 ? "" : key ? "That key was refused." : NEEDED;
  if (key === access.key) {
    access.problem = problem;
    if (problem || response?.ok) access.wanted = Boolean(problem);
  }
  if (!response) throw new Error("The server cannot be reached. Check that it is running, then try again.");
  if (problem) throw Object.assign(new Error(problem), {name: "KeyError"});
  if (!response.ok) {
    const answer = await response.json().catch(() => null);
    throw new Error(answer?.error?.message ?? `The server answered ${response.status}.`);
  }
  return response;
}

/** The chunks of a streamed completion. Throws if the stream ends without [DONE]. */
export async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const {value, done} = await reader.read().catch(() => ({done: true}));
    if (done) throw new Error("The connection to the server was lost.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (!line.startsWith("data:")) continue;
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw Object.assign(new Error(chunk.error.message), {param: chunk.error.param});
      yield chunk;
    }
  }
}
