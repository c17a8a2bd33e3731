// Calls to the server. Paths are relative, so that the page also works under a proxy's prefix.

import { $ } from "./dom.js";
import { tab } from "./store.js";

const UNREACHABLE = "The server does not answer. Check that seamline serve is still running.";
const LOCKED = "This server needs a key. Send a message, or reload the page, to enter it.";
let key = tab.get("key");
let asking = null;
let hasDeclined = false;

function askForKey() {
  asking ??= new Promise(resolve => {
    const dialog = $("login");
    $("wrong-key").hidden = !key;
    dialog.returnValue = "";
    dialog.onclose = () => {
      const entered = dialog.returnValue === "entered";
      if (entered) tab.set("key", (key = $("key").value.trim()));
      $("key").value = "";
      asking = null;
      hasDeclined = !entered;
      resolve(entered);
    };
    dialog.showModal();
  });
  return asking;
}

async function call(path, body, signal) {
  const offered = key;
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const request = { method: body ? "POST" : "GET", body: body && JSON.stringify(body), headers, signal };
  const response = await fetch(path, request).catch(() => Promise.reject(new Error(UNREACHABLE)));
  if (response.ok) return response;
  if (response.status === 401) {
    if (key !== offered || (!hasDeclined && (await askForKey()))) return call(path, body, signal);
    throw new Error(LOCKED);
  }
  const refusal = await response.json().catch(() => null);
  throw new Error(refusal?.error?.message ?? `The server answered with status ${response.status}.`);
}

export const json = async (path, body) => (await call(path, body)).json();

export const about = (model, path) => json(`${path}?${new URLSearchParams({ model })}`);

/** The chunks of a chat completion. */
export async function* chat(request, signal) {
  hasDeclined = false;
  const response = await call("v1/chat/completions", { ...request, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection to the server broke before the reply was complete.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter(line => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
