// The pictures of messages, as data: URLs. They lie in IndexedDB, since two photos would fill localStorage.

import { element } from "./dom.js";

const AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MOST_BYTES = 2 ** 21;
const LONGEST_SIDE = 2048;

/** Those that are not in the database, by id: not yet, or because it refused them. */
export const held = new Map();
/** The ids of the latter. */
export const refused = new Set();
let database;

function transact(mode, action) {
  database ??= new Promise((resolve, reject) => {
    const opening = indexedDB.open("seamline", 1);
    opening.onupgradeneeded = () => opening.result.createObjectStore("images");
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = reject;
  });
  return database.then(opened => new Promise((resolve, reject) => {
    const transaction = opened.transaction("images", mode);
    const request = action(transaction.objectStore("images"));
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = reject;
  }));
}

/** Undefined if the browser has dropped it. */
export const urlOf = async id => held.get(id) ?? (await transact("readonly", table => table.get(id)).catch(() => undefined));

export async function keep(id) {
  if (!held.has(id)) return;
  try {
    await transact("readwrite", table => table.put(held.get(id), id));
    held.delete(id);
    refused.delete(id);
  } catch {
    if (held.has(id)) refused.add(id);
  }
}

export function forget(id) {
  held.delete(id);
  refused.delete(id);
  transact("readwrite", table => table.delete(id)).catch(() => {});
}

/** A large one is made smaller, since every later turn sends it again. */
export async function read(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not a picture that this browser can read. Use PNG, JPEG, WebP or GIF.`);
  });
  const scale = Math.min(LONGEST_SIDE / Math.max(bitmap.width, bitmap.height), 1);
  if (scale === 1 && file.size <= MOST_BYTES && AS_THEY_ARE.includes(file.type)) {
    return new Promise((resolve, reject) => {
      const onerror = () => reject(new Error(`${file.name} cannot be read. Add it again.`));
      Object.assign(new FileReader(), { onload: ({ target }) => resolve(target.result), onerror }).readAsDataURL(file);
    });
  }
  const [width, height] = [bitmap.width, bitmap.height].map(side => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.92);
}

export function thumbnail(id) {
  const picture = element("img", { alt: "Attached image" });
  urlOf(id).then(url => (url ? (picture.src = url) : (picture.alt = "This image is no longer stored")));
  return picture;
}

/** A message's content for a request. */
export async function contentOf({ content, images }) {
  if (!images?.length) return content;
  const urls = await Promise.all(images.map(urlOf));
  if (urls.includes(undefined)) throw new Error("The browser no longer has an image of this conversation. Begin a new one.");
  const parts = urls.map(url => ({ type: "image_url", image_url: { url } }));
  return content ? [...parts, { type: "text", text: content }] : parts;
}
