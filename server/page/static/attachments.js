// The pictures that will go with the next message: pasted, dropped or chosen.

import { about } from "./api.js";
import { $, button, element, tell } from "./dom.js";
import * as images from "./images.js";
import { newId } from "./store.js";

let ids = [];
/** Once all that was added so far has been read: whether none of the last was refused. */
export let ready = Promise.resolve(true);
export let isReading = false;

export const count = () => ids.length;

export function take() {
  const taken = ids;
  show([]);
  return taken;
}

export const putBack = taken => show([...taken, ...ids]);

function show(next) {
  ids = next;
  const item = (id, index) => {
    const remove = () => {
      images.forget(id);
      show(ids.filter(other => other !== id));
      $("prompt").focus();
    };
    return element("li", {}, images.thumbnail(id), button("×", remove, { ariaLabel: `Remove image ${index + 1}`, title: "Remove" }));
  };
  $("attachments").replaceChildren(...ids.map(item));
  $("attachments").hidden = !ids.length;
}

function add(files) {
  const model = $("model").value;
  tell($("error"), null);
  const report = error => tell($("error"), error.message);
  isReading = true;
  const reading = (ready = ready.then(async () => {
    if (!(await about(model, "props")).modalities.vision) {
      throw new Error(`${model} cannot see images. Serve a model that can, with --vision or --mmproj.`);
    }
    for (const file of files) await images.read(file).then(hold, report);
  }).catch(report).then(() => {
    isReading = ready !== reading;
    return $("error").hidden;
  }));
  $("prompt").focus();
}

function hold(url) {
  const id = newId();
  images.held.set(id, url);
  show([...ids, id]);
}

const hasFiles = transfer => transfer.types.includes("Files");

addEventListener("paste", event => {
  const { clipboardData } = event;
  // Office programs put a picture of the copied text beside it.
  const isText = clipboardData.types.includes("text/html") && clipboardData.getData("text/plain").trim();
  if (!hasFiles(clipboardData) || isText || document.querySelector("dialog[open]")) return;
  event.preventDefault();
  add([...clipboardData.files]);
});
addEventListener("dragover", event => hasFiles(event.dataTransfer) && event.preventDefault());
addEventListener("drop", event => {
  if (!hasFiles(event.dataTransfer)) return;
  event.preventDefault(); // or the browser would leave the page for the file
  $("chat-tab").click();
  add([...event.dataTransfer.files]);
});
$("attach").onclick = () => $("chooser").click();
$("chooser").onchange = ({ target }) => {
  add([...target.files]);
  target.value = "";
};
