// The open conversation: sending, stopping, editing and retrying.

import * as api from "./api.js";
import * as attachments from "./attachments.js";
import { $, submitOnEnter, tell, update } from "./dom.js";
import * as images from "./images.js";
import { questionView, replyView } from "./messages.js";
import * as store from "./store.js";

const SAVE_EVERY = 1000;

export let conversation;
/** "change": another conversation is open, or this one was saved. */
export const events = new EventTarget();
/** The replies being written, by conversation. They go on while another conversation is open. */
const running = new Map();
const views = new WeakMap();
let follows = true;

const runOf = each => [...running.keys()].find(({ id }) => id === each.id);

export function open(next) {
  conversation = runOf(next) ?? next;
  follows = true;
  tell($("error"), null);
  draw();
}

export function openNew() {
  const { model = "", settings } = store.shared.get("preferences") ?? {};
  open(store.create({ model, settings: { ...settings } }));
}

/** Sets the model or the settings, for this conversation and for new ones. */
export function configure(fields) {
  Object.assign(conversation, fields);
  store.shared.set("preferences", { model: conversation.model, settings: conversation.settings });
  save(conversation);
}

export function remove(id) {
  const busy = runOf({ id });
  if (busy) running.get(busy).abort("deleted");
  const shown = store.imagesOf(busy ?? store.load(id));
  store.remove(id);
  store.dropUnusedImages(shown);
  keepImages([...images.refused]); // there may be room now
  if (id === conversation.id) openNew();
}

function save(each) {
  if (each.messages.length) store.save(each);
  events.dispatchEvent(new Event("change"));
}

async function keepImages(ids) {
  if (!ids.length) return;
  await Promise.all(ids.map(images.keep));
  events.dispatchEvent(new Event("change"));
}

function viewOf(message) {
  const index = () => conversation.messages.indexOf(message);
  const resend = (content, closeEditor) => {
    if (running.has(conversation)) return;
    closeEditor();
    ask(index(), { ...message, content });
  };
  const retry = () => ask(index() - 1, { ...conversation.messages[index() - 1] });
  if (!views.has(message)) {
    views.set(message, message.role === "user" ? questionView(message, resend) : replyView(message, retry, follow));
  }
  return views.get(message);
}

function draw() {
  const nodes = conversation.messages.map(message => viewOf(message).node);
  update($("messages"), nodes, (a, b) => a === b);
  $("chat").classList.toggle("running", running.has(conversation));
  $("send").textContent = running.has(conversation) ? "Stop" : "Send";
  events.dispatchEvent(new Event("change"));
  follow();
}

function follow() {
  if (follows) $("scroller").scrollTop = $("scroller").scrollHeight;
}

async function requestFor({ system, ...sampling }, messages, model) {
  const history = await Promise.all(messages.map(async each => ({ role: each.role, content: await images.contentOf(each) })));
  if (system) history.unshift({ role: "system", content: system });
  return { ...sampling, model, messages: history, reasoning_format: "deepseek", timings_per_token: true };
}

/** Puts a question at this index, in place of what was there, and streams the reply. */
async function ask(index, { content, images: shown = [] }) {
  const original = conversation;
  if (index < original.messages.length - 2) conversation = store.create(structuredClone(original)); // keeps later turns
  const [asked, before, model] = [conversation, conversation.messages, $("model").value];
  asked.messages = [...before.slice(0, index), { role: "user", content, ...(shown.length && { images: shown }) }];
  asked.model = model;
  const request = requestFor(asked.settings, asked.messages, model);
  const reply = { role: "assistant", content: "", reasoning_content: "", model, finish_reason: "unfinished" };
  asked.messages.push(reply);
  const stopper = new AbortController();
  running.set(asked, stopper);
  open(asked);
  viewOf(reply).refresh(true);
  $("announcement").textContent = "";
  $("prompt").focus();
  if (index === before.length) save(asked); // an earlier reply is written over only once the new one has begun
  keepImages(shown);

  let failure = null;
  try {
    await stream(await request, reply, asked, stopper.signal);
  } catch (error) {
    if (stopper.signal.aborted) reply.finish_reason = "stopped";
    else failure = error.message;
  }
  running.delete(asked);
  if (stopper.signal.reason === "deleted") return;
  viewOf(reply).refresh(false);

  const isEmpty = !reply.content && !reply.reasoning_content;
  const replaces = index < before.length;
  if (isEmpty && (failure || (replaces && stopper.signal.aborted))) {
    // Nothing came: the conversation is as it was, and the user's text goes back to the box.
    asked.messages = before;
    if (before[index]?.content !== content) setDraft([content, $("prompt").value].filter(Boolean).join("\n\n"));
    if (!replaces) attachments.putBack(shown);
    if (asked !== original || !before.length) store.remove(asked.id);
    else save(asked);
    if (conversation === asked) conversation = original;
  } else {
    save(asked);
    $("announcement").textContent = reply.content;
  }
  if (failure) tell($("error"), failure);
  draw();
}

async function stream(request, reply, asked, signal) {
  let saved = 0;
  for await (const { choices: [choice], timings } of api.chat(request, signal)) {
    reply.content += choice?.delta.content ?? "";
    reply.reasoning_content += choice?.delta.reasoning_content ?? "";
    reply.finish_reason = choice?.finish_reason ?? reply.finish_reason;
    reply.timings = timings ?? reply.timings;
    viewOf(reply).grow();
    if ((reply.content || reply.reasoning_content) && Date.now() > saved + SAVE_EVERY) {
      saved = Date.now();
      save(asked);
    }
  }
}

function setDraft(text) {
  $("prompt").value = text;
  store.tab.set("draft", text);
}

function send() {
  if (attachments.isReading) return attachments.ready.then(hasAll => hasAll && send());
  const content = $("prompt").value;
  if (running.has(conversation) || !(content.trim() || attachments.count())) return;
  setDraft("");
  ask(conversation.messages.length, { content, images: attachments.take() });
}

const stop = () => running.get(conversation)?.abort();

$("prompt").value = store.tab.get("draft") ?? "";
$("prompt").oninput = () => store.tab.set("draft", $("prompt").value);
$("prompt").onkeydown = event => void (event.key === "Escape" && !event.isComposing && stop());
submitOnEnter($("prompt"), send);
$("composer").onsubmit = event => {
  event.preventDefault();
  (running.has(conversation) ? stop : send)();
};

new ResizeObserver(follow).observe($("scroller"));
let lastTop = 0;
$("scroller").onscroll = ({ target: { scrollTop, scrollHeight, clientHeight } }) => {
  follows = scrollHeight - scrollTop - clientHeight < 8 || (follows && scrollTop >= lastTop);
  lastTop = scrollTop;
};

addEventListener("pagehide", () => {
  for (const each of running.keys()) if (each.messages.at(-1).content) store.save(each);
});

store.onChangeElsewhere(id => {
  const isEditing = $("messages").querySelector("textarea");
  const changed = id === conversation.id && !running.has(conversation) && !isEditing && store.load(id);
  if (changed) {
    const known = conversation.messages; // those that are the same keep their views
    const same = (message, index) => (JSON.stringify(message) === JSON.stringify(known[index]) ? known[index] : message);
    conversation = Object.assign(changed, { messages: changed.messages.map(same) });
  }
  draw();
});
