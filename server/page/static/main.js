// Starts the page, and keeps the model picker and the two tabs.

import { json } from "./api.js";
import * as chat from "./chat.js";
import { $, element, sleep, tell, update } from "./dom.js";
import { showMemory, showPlan } from "./plan.js";
import "./settings.js";
import "./sidebar.js";
import * as store from "./store.js";

const POLL_EVERY = 2000;
const tabs = [$("chat-tab"), $("plan-tab")];
const OTHER_USES = { embedding: "embeddings, at /v1/embeddings", reranking: "reranking, at /v1/rerank" };
let models = [];

/** The server knows a model's purpose once it has planned it. */
const mayChat = model => !OTHER_USES[model.purpose];

/** Without its owner where that is clear, since a phone shows only the start. */
function label({ id, status }) {
  const short = id.split("/").at(-1);
  const name = models.some(other => other.id !== id && other.id.split("/").at(-1) === short) ? id : short;
  return models.length > 1 && status.value !== "unloaded" ? `${name} (${status.value})` : name;
}

function drawModels() {
  update($("model"), models.map(model => element("option", { value: model.id }, label(model))));
  const named = id => models.find(model => model.id === id);
  const talkers = models.filter(mayChat);
  const loaded = talkers.find(model => model.status.value === "loaded");
  const chosen = named(chat.conversation.model) ?? loaded ?? talkers[0] ?? models[0];
  if ($("model").value !== (chosen?.id ?? "")) $("model").value = chosen?.id ?? "";
  $("attach").hidden = !chosen || chosen.modalities?.vision === false;
  const use = OTHER_USES[chosen?.purpose];
  tell($("no-chat"), use && `${chosen.id} does not chat. It is for ${use}.`);
}

function drawPlan() {
  if (!$("plan").hidden) return Promise.all([showPlan($("model").value), showMemory()]);
}

function select(chosen) {
  for (const tab of tabs) {
    tab.ariaSelected = tab === chosen;
    $(tab.getAttribute("aria-controls")).hidden = tab !== chosen;
  }
  drawPlan();
}

for (const [index, tab] of tabs.entries()) {
  tab.onclick = () => select(tab);
  tab.onkeydown = ({ key }) => {
    if (key !== "ArrowLeft" && key !== "ArrowRight") return;
    tabs[1 - index].focus();
    select(tabs[1 - index]);
  };
}
$("model").onchange = () => {
  chat.configure({ model: $("model").value });
  drawPlan();
};
chat.events.addEventListener("change", () => {
  store.tab.set("open", chat.conversation.id);
  drawModels();
});

const last = store.load(store.tab.get("open"));
if (last) chat.open(last);
else chat.openNew();

while (true) {
  try {
    const before = JSON.stringify(models);
    models = (await json("v1/models")).data;
    drawModels();
    tell($("unreachable"), models.length ? null : "This server has no models. Fetch one with seamline pull.");
    if (JSON.stringify(models) !== before) await drawPlan();
    else if (!$("plan").hidden) await showMemory();
  } catch (error) {
    tell($("unreachable"), error.message);
  }
  await sleep(POLL_EVERY);
  await new Promise(requestAnimationFrame); // which waits while the tab is hidden
}
