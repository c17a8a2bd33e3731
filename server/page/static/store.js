// Conversations in the browser's storage. docs/page.md has the format, which every later release must read.
// Each has its own entry, so that a damaged one, or another tab's writing, cannot touch the rest.

import * as images from "./images.js";

const FORMAT = 1;
const PREFIX = "seamline.conversation.";

/** Any use of storage throws where it is full or turned off. */
function attempt(action, otherwise) {
  try {
    return action();
  } catch {
    return otherwise;
  }
}

const values = area => ({
  get: name => attempt(() => JSON.parse(window[area].getItem(`seamline.${name}`)), null),
  set: (name, value) => attempt(() => window[area].setItem(`seamline.${name}`, JSON.stringify(value))),
});
export const tab = values("sessionStorage");
export const shared = values("localStorage");

/** Those that the storage refused, by id. */
export const unsaved = new Map();
const lastSeen = new WeakMap();

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export const create = fields => ({ model: "", settings: {}, messages: [], ...fields, format: FORMAT, id: newId() });

export const raw = id => attempt(() => localStorage.getItem(PREFIX + id), null);

const isText = value => typeof value === "string";
const isMessage = message => ["user", "assistant"].includes(message.role) && isText(message.content) && (message.images ?? []).every(isText);

export const imagesOf = conversation => conversation?.messages.flatMap(message => message.images ?? []) ?? [];

/** Null if it is damaged or of a later format. Such an entry is never written over. */
export function load(id) {
  if (unsaved.has(id)) return unsaved.get(id);
  return attempt(() => {
    const text = raw(id);
    const stored = JSON.parse(text);
    if (stored.format !== FORMAT || !stored.messages.every(isMessage)) return null;
    const conversation = { ...stored, settings: { ...stored.settings }, id };
    lastSeen.set(conversation, text);
    return conversation;
  }, null);
}

/** If another tab has changed it meanwhile, this version goes on under a new id and both are kept. */
export function save(conversation) {
  unsaved.delete(conversation.id);
  const stored = raw(conversation.id);
  if (stored !== null && stored !== lastSeen.get(conversation)) conversation.id = newId();
  conversation.updated = Date.now();
  const text = JSON.stringify(conversation);
  try {
    localStorage.setItem(PREFIX + conversation.id, text);
    lastSeen.set(conversation, text);
  } catch {
    unsaved.set(conversation.id, conversation);
  }
}

/** Those that would not be whole after a reload. */
export const atRisk = () => list().map(([, each]) => each).filter(each => unsaved.has(each?.id) || imagesOf(each).some(id => images.refused.has(id)));

/** Copies of a conversation share its images. An entry that cannot be read may name them too. */
export function dropUnusedImages(ids) {
  const texts = list().map(([id, each]) => (each ? JSON.stringify(each) : raw(id))).join();
  ids.filter(id => !texts.includes(id)).forEach(images.forget);
}

export function remove(id) {
  unsaved.delete(id);
  attempt(() => localStorage.removeItem(PREFIX + id));
  [...unsaved.values()].forEach(save);
}

/** Pairs of an id and what `load` gives, the latest first. */
export function list() {
  const names = attempt(() => Object.keys(localStorage), []).filter(name => name.startsWith(PREFIX));
  const ids = new Set([...unsaved.keys(), ...names.map(name => name.slice(PREFIX.length))]);
  return [...ids].map(id => [id, load(id)]).sort(([, a], [, b]) => (b?.updated ?? 0) - (a?.updated ?? 0));
}

export function onChangeElsewhere(listener) {
  addEventListener("storage", ({ key }) => key?.startsWith(PREFIX) && listener(key.slice(PREFIX.length)));
}
