// The pictures of messages, as data: URLs. They lie in IndexedDB, since two photos would fill localStorage.

import { element } from "./dom.js";

const AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MOST_BYTES = 2 ** 21;
const LONGEST_SIDE = 2048;
const THUMBNAIL_SIDE = 512;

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
  if (Math.max(bitmap.width, bitmap.height) <= LONGEST_SIDE && file.size <= MOST_BYTES && AS_THEY_ARE.includes(file.type)) {
    return new Promise((resolve, reject) => {
      const onerror = () => reject(new Error(`${file.name} cannot be read. Add it again.`));
      Object.assign(new FileReader(), { onload: ({ target }) => resolve(target.result), onerror }).readAsDataURL(file);
    });
  }
  return draw(element("canvas"), bitmap, LONGEST_SIDE).toDataURL("image/jpeg", 0.92);
}

/** A canvas, since the page's policy lets an <img> show nothing but the server's own files. */
export function thumbnail(id) {
  const canvas = element("canvas", { role: "img", ariaLabel: "Attached image", width: 72, height: 72 });
  urlOf(id)
    .then(url => createImageBitmap(new Blob([Uint8Array.from(atob(url.split(",")[1]), each => each.charCodeAt(0))])))
    .then(bitmap => draw(canvas, bitmap, THUMBNAIL_SIDE))
    .catch(() => canvas.replaceWith(element("span", { className: "quiet" }, "This image is no longer stored.")));
  return canvas;
}

/** On white, as the model sees it. */
function draw(canvas, bitmap, longestSide) {
  const scale = Math.min(longestSide / Math.max(bitmap.width, bitmap.height), 1);
  const [width, height] = [bitmap.width, bitmap.height].map(side => Math.max(Math.round(side * scale), 1));
  const context = Object.assign(canvas, { width, height }).getContext("2d");
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" }).fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas;
}

/** A message's content for a request. */
export async function contentOf({ content, images }) {
  if (!images?.length) return content;
  const urls = await Promise.all(images.map(urlOf));
  if (urls.includes(undefined)) throw new Error("The browser no longer has an image of this conversation. Begin a new one.");
  const parts = urls.map(url => ({ type: "image_url", image_url: { url } }));
  return content ? [...parts, { type: "text", text: content }] : parts;
}
