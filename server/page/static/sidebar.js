// The list of conversations.

import * as chat from "./chat.js";
import { $, button, download, element, update } from "./dom.js";
import * as images from "./images.js";
import * as store from "./store.js";

const isAnyAtRisk = () => store.unsaved.size > 0 || images.refused.size > 0;

function toggle(isOpen) {
  $("menu").ariaExpanded = isOpen;
  document.body.classList.toggle("menu-open", isOpen);
}

function item([id, conversation]) {
  const opening = [...(conversation?.messages[0]?.content.trim().slice(0, 160) ?? "")].slice(0, 80).join("");
  const title = conversation ? opening || (store.imagesOf(conversation).length ? "An image" : "") : "Unreadable: download it";
  const choose = () => {
    const stored = store.load(id);
    if (!stored) return download(store.raw(id));
    chat.open(stored);
    showChat();
  };
  const remove = () => {
    if (!confirm(`Delete “${title}”?`)) return;
    chat.remove(id);
    draw();
    $("new").focus();
  };
  return element("li", { id: `conversation-${id}` },
    button(title, choose, { ariaCurrent: id === chat.conversation.id }),
    button("×", remove, { ariaLabel: `Delete ${title}`, title: "Delete" }));
}

function draw() {
  update($("conversations"), store.list().map(item));
  $("unsaved").hidden = !isAnyAtRisk();
}

function showChat() {
  toggle(false);
  $("chat-tab").click();
  $("prompt").focus();
}

chat.events.addEventListener("change", draw);
$("new").onclick = () => {
  chat.openNew();
  showChat();
};
$("menu").onclick = () => {
  toggle($("menu").ariaExpanded !== "true");
  $("new").focus();
};
$("sidebar").onkeydown = event => {
  if (event.key !== "Escape") return;
  toggle(false);
  $("menu").focus();
};
document.body.addEventListener("click", event => event.target === document.body && toggle(false));
$("rescue").onclick = async () => {
  const whole = async message => ({ ...message, images: message.images && (await Promise.all(message.images.map(images.urlOf))) });
  const rescued = store.atRisk().map(async each => ({ ...each, messages: await Promise.all(each.messages.map(whole)) }));
  download(JSON.stringify(await Promise.all(rescued), null, 2));
};
addEventListener("beforeunload", event => isAnyAtRisk() && event.preventDefault());
